"""Builds the native core. Everything else is declared in pyproject.toml."""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

COMPILER_FIX = (
    "Install one with `apt install gcc libc6-dev`, `dnf install gcc` or `conda install -c conda-forge gcc`, "
    "or name yours, as in CC=clang."
)
HEADERS_FIX = "Install them with `apt install python{0}.{1}-dev` or `dnf install python{0}.{1}-devel`."


def try_compiling(header: str) -> str:
    """The compiler's complaint, or nothing if it can build a library with this header."""
    settings = [os.environ.get("CC") or sysconfig.get_config_var("CC")]
    settings += [os.environ.get(name, "") for name in ("CFLAGS", "CPPFLAGS")]
    command = shlex.split(" ".join(settings))
    command += [f"-I{sysconfig.get_path(folder)}" for folder in ("include", "platinclude")]
    with tempfile.TemporaryDirectory() as folder:
        command += ["-shared", "-x", "c", "-", "-o", f"{folder}/trial.so"]
        try:
            result = subprocess.run(command, input=f"#include <{header}>\n", capture_output=True, text=True)
        except OSError as error:
            return f"{command[0]}: {error.strerror}\n"
    return f"{result.stderr}{command[0]} ended with code {result.returncode}\n" if result.returncode else ""


def find_obstacle() -> str | None:
    if sys.platform != "linux":
        return "Halay runs only on Linux. On Windows use WSL 2, and on macOS a container or a virtual machine."
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "Halay does not run on free-threaded Python. Use a build with the GIL, whose name has no t at its end."
    if not (complaint := try_compiling("Python.h")):
        return None
    if worse := try_compiling("stdio.h"):
        return f"{worse}Halay needs a working C compiler. {COMPILER_FIX}"
    return f"{complaint}Halay needs Python's C headers. {HEADERS_FIX.format(*sys.version_info)}"


class BuildForEveryPython(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """Python 3.15 would put the platform in the name, and no earlier one looks for that."""
        return os.path.join(*fullname.split(".")) + ".abi3.so"


# This is no part of the build step, which pip takes only after it has downloaded the frameworks.
if obstacle := find_obstacle():
    sys.exit(obstacle)

setup(
    ext_modules=[
        Extension(
            "halay._native",
            sources=sorted(glob("native/*.c")),
            depends=sorted(glob("native/*.h")),
            libraries=["dl", "pthread"],
            define_macros=[("Py_LIMITED_API", "0x030B0000"), ("_GNU_SOURCE", None)],
            # A fused multiply-add would round differently from one vector level to the next.
            extra_compile_args=["-std=gnu11", "-O2", "-g0", "-ffp-contract=off", "-fvisibility=hidden"],
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildForEveryPython},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
