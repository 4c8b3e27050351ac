"""`python -m halay` is the `halay` command."""

import sys

from halay._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
