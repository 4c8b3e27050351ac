"""`python -m halay._auto MODE SCRIPT [ARGUMENT ...]`: one rank of a plain script."""

import sys

if __name__ == "__main__":
    # `-m` has put the working folder first, where a file of the user's could pass for a module that Halay imports.
    if not sys.flags.safe_path:
        del sys.path[0]
    from halay._auto.start import main

    main(sys.argv[1], sys.argv[2:])
