"""An MPI installation that can tell its version, and fails to start a job."""

from pathlib import Path

HYDRA = "HYDRA build details:\n    Version:    {}\n"


def install_fake_mpi(prefix: Path, version_text: str, library: str) -> Path:
    for folder in ("bin", "lib"):
        (prefix / folder).mkdir(parents=True)
    (prefix / "lib" / library).touch()
    launcher = prefix / "bin/mpiexec"
    launcher.write_text(
        f"#!/bin/sh\n[ \"$1\" = --version ] && echo '{version_text}' && exit\necho no fabric >&2\nexit 3\n"
    )
    launcher.chmod(0o755)
    return launcher.parent
