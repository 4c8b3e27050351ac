"""`pretend.py STEP... -- COMMAND...` changes what a mount namespace shows, and runs the command in it.

gpus=N          the machine has N GPUs, which are /dev/null
bind=FROM=TO    a bind mount
user=FOLDER     become the user `guest`, who can reach this Python, the checkout and FOLDER
"""

import os
import stat
import subprocess
import sys
from pathlib import Path

GUEST = 4242


def mount(*arguments, **options):
    subprocess.run(["mount", "--no-canonicalize", *map(str, arguments)], check=True, **options)


def reopen(folder, names):
    """Cover a folder with one that anybody can enter, and that has these of its entries."""
    old = os.open(folder, os.O_PATH)
    mount("-t", "tmpfs", "-o", "mode=755", "reopened", folder)
    for name in names:
        source, target = Path(f"/proc/self/fd/{old}/{name}"), folder / name
        if source.is_symlink():
            target.symlink_to(os.readlink(source))
        else:
            (target.mkdir if source.is_dir() else target.touch)()
            mount("--rbind", source, target, pass_fds=[old])


def gpus(count):
    reopen(Path("/dev"), [name for name in os.listdir("/dev") if not name.startswith("nvidia")])
    for name in ["ctl", *range(int(count))]:
        Path(f"/dev/nvidia{name}").touch()
        mount("--bind", "/dev/null", f"/dev/nvidia{name}")


def bind(source, target):
    os.makedirs(target, exist_ok=True)
    mount("--rbind", source, target)


def user(folder):
    needed = [Path(path).resolve() for path in (folder, __file__, sys.prefix, sys.base_prefix)]
    for parent in sorted({parent for path in needed for parent in path.parents}):
        if not parent.stat().st_mode & stat.S_IXOTH:
            reopen(parent, {path.relative_to(parent).parts[0] for path in needed if parent in path.parents})
    accounts = Path(folder, f"passwd-{os.getpid()}")
    accounts.write_text(f"guest:x:{GUEST}:{GUEST}::/nonexistent:/bin/sh\n")
    accounts.chmod(0o644)
    mount("--bind", accounts, "/etc/passwd")
    os.setgroups([])
    os.setresgid(GUEST, GUEST, GUEST)
    os.setresuid(GUEST, GUEST, GUEST)


if __name__ == "__main__":
    end = sys.argv.index("--")
    for step, *arguments in (word.split("=") for word in sys.argv[1:end]):
        {"gpus": gpus, "bind": bind, "user": user}[step](*arguments)
    os.execvp(sys.argv[end + 1], sys.argv[end + 1 :])
