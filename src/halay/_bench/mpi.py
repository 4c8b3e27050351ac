"""Finds the MPI installations of this machine, and chooses the settings that suit each on one host."""

import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from halay._launch.mpirun import locate_mpirun

FAMILIES = {"mpich": "MPICH", "openmpi": "Open MPI"}
_LAUNCHERS = ("mpiexec.mpich", "mpiexec.hydra", "mpiexec.openmpi", "mpiexec")
_VERSION_PATTERNS = {
    "mpich": r"HYDRA build details:\s+Version:\s+(\d\S*)",
    "openmpi": r"\((?:OpenRTE|Open MPI)\) (\d\S*)",
}
# The last of each family's names is the one that mpi4py's wheel links to.
_LIBRARIES = {"mpich": ("libmpich.so.12", "libmpi.so.12"), "openmpi": ("libmpi.so.40",)}
_MPICH_YIELD = "MPIR_CVAR_ENABLE_HEAVY_YIELD"


@dataclass(frozen=True)
class Installation:
    family: str
    version: str
    launcher: Path
    library: Path
    build_details: str  # all that `mpiexec --version` prints

    @property
    def name(self) -> str:
        return f"{FAMILIES[self.family]} {self.version}"

    @property
    def aliases(self) -> dict[str, str]:
        """The name under which mpi4py looks for the library, where a distribution has renamed it."""
        usual = _LIBRARIES[self.family][-1]
        return {} if self.library.name == usual else {usual: str(self.library)}

    def can_yield(self) -> bool:
        """Whether a waiting rank can give its core away. If not, sharing cores costs a second a megabyte."""
        return self.family != "mpich" or _MPICH_YIELD.encode() in self.library.read_bytes()


def search_folders() -> list[Path]:
    """A wheel's mpiexec lies beside Python, which is not on PATH unless its environment is activated."""
    return [Path(sys.executable).parent, *(Path(folder) for folder in os.get_exec_path() if folder)]


def find_installations(folders: Iterable[Path]) -> list[Installation]:
    """One for each distinct version: which is the fastest is for the measurement to say."""
    launchers: dict[Path, Path] = {}
    for launcher in (folder / name for folder in folders for name in _LAUNCHERS):
        if os.path.isfile(launcher):
            launchers.setdefault(launcher.resolve(), launcher.absolute())
    found: dict[str, Installation] = {}
    for target, launcher in launchers.items():
        details = _ask_version(launcher)
        if identity := identify(details):
            family, version = identity
            if library := _find_library(target.parent.parent, family):
                installation = Installation(family, version, launcher, library, details)
                found.setdefault(installation.name, installation)
    return list(found.values())


def identify(build_details: str) -> tuple[str, str] | None:
    """The family and version, from a launcher's own words. Its file name says little."""
    for family, pattern in _VERSION_PATTERNS.items():
        if match := re.search(pattern, build_details):
            return family, match[1]
    return None


def identify_mpirun() -> tuple[str, str] | None:
    """The family and version of the one that `halay run --mpi` takes."""
    program = locate_mpirun(os.environ)
    return identify(_ask_version(Path(program))) if program else None


def settings(installation: Installation, ranks: int, crowded: bool) -> tuple[tuple[str, ...], dict[str, str]]:
    """The launcher's command and environment. `crowded` says that the ranks outnumber the cores."""
    command = [str(installation.launcher), "-n", str(ranks)]
    environment = {
        "MPI4PY_LIBMPI": str(installation.library),
        "MPI4PY_RC_THREAD_LEVEL": "single",  # spares every call a lock
        # MPI allocates scratch memory in every call. Unless malloc keeps it, page faults can double the time.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": "-1",
    }
    if installation.family == "mpich":
        command += ["-launcher", "fork", "-hosts", "localhost"]
        # Within a host the data goes through shared memory. These keep the idle network module quiet.
        environment["UCX_TLS"] = "self,sm"
        if re.search(r"ch4:\S*ofi", installation.build_details):
            environment |= {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
        if crowded:
            environment |= {
                _MPICH_YIELD: "1",
                "MPI4PY_RC_THREAD_LEVEL": "multiple",  # it yields only where it would hand over its lock
                "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
                "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "10",
            }
    else:
        # The ranks bind themselves: Open MPI's own binding ignores the cores that `taskset` allows.
        command += ["-H", f"localhost:{ranks}", "--oversubscribe", "--bind-to", "none", "--allow-run-as-root"]
        environment |= {
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "self,vader",
            "OMPI_MCA_mpi_yield_when_idle": str(int(crowded)),
        }
        if installation.version.startswith(("3.", "4.")):
            environment["OMPI_MCA_plm"] = "isolated"  # or it refuses to start where ssh isn't installed
    return tuple(command), environment


def with_usual_malloc(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not name.startswith("MALLOC_")}


def _ask_version(launcher: Path) -> str:
    try:
        answer = subprocess.run([launcher, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return (answer.stdout + answer.stderr).decode(errors="replace")


def _find_library(prefix: Path, family: str) -> Path | None:
    folders = ("lib", "lib64", f"lib/{sysconfig.get_config_var('MULTIARCH')}")
    candidates = (prefix / folder / name for folder in folders for name in _LIBRARIES[family])
    return next((library for library in candidates if library.exists()), None)
