"""What a host has: packages, files and GPUs. No framework is imported, as that takes seconds and may claim a GPU."""

import hashlib
import importlib
import importlib.metadata
import os
import re
import subprocess
from typing import NamedTuple

_DRIVER_SECONDS = 20
# Each package, and the names under which it is distributed.
_PACKAGES = {
    "numpy": ("numpy",),
    "torch": ("torch",),
    "tensorflow": ("tensorflow", "tensorflow-cpu", "tensorflow-aarch64", "tensorflow-rocm", "tf-nightly"),
    "keras": ("keras",),
    "jax": ("jax",),
    "mpi4py": ("mpi4py",),
}


class Facts(NamedTuple):
    """An error is "" if there is none."""

    packages: dict[str, str]
    core_error: str = ""
    folder_error: str = ""
    script_error: str = ""
    script_digest: str = ""
    gpus: tuple[str, ...] = ()
    gpu_error: str = ""


def gather_facts(folder: str, script: str | None) -> Facts:
    digest, script_error = read_digest(os.path.join(folder, script)) if script else ("", "")
    return Facts(_packages(), _core_error(), _folder_error(folder), script_error, digest, *_gpus())


def read_digest(path: str) -> tuple[str, str]:
    """A file's digest, or why there is none."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            return "", "Not a file"
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest(), ""
    except OSError as error:
        return "", error.strerror or str(error)


def visible_gpus(listing: str, visible: str | None) -> tuple[str, ...]:
    """The models that CUDA_VISIBLE_DEVICES leaves of `nvidia-smi -L`. CUDA stops at the first entry that is no GPU."""
    devices = re.findall(r"^\s*(?:GPU (\d+): (.*)|(MIG \S+) .*:) \(UUID: (\S+)\)", listing, re.MULTILINE)
    if visible is None:
        return tuple(model for index, model, _, _ in devices if index)
    models = []
    for entry in map(str.strip, visible.split(",")):
        found = [model or part for index, model, part, uuid in devices if entry == index or uuid.startswith(entry)]
        if not entry or len(found) != 1:
            break
        models += found
    return tuple(models)


def _packages() -> dict[str, str]:
    versions = {}
    for package, distributions in _PACKAGES.items():
        for distribution in distributions:
            try:
                versions[package] = importlib.metadata.version(distribution)
            except importlib.metadata.PackageNotFoundError:
                continue
            break
    return versions


def _core_error() -> str:
    try:
        importlib.import_module("halay._native")
    except ImportError as error:
        return str(error)
    return ""


def _folder_error(folder: str) -> str:
    try:
        os.chdir(folder)
    except OSError as error:
        return error.strerror or str(error)
    return ""


def _gpus() -> tuple[tuple[str, ...], str]:
    try:
        answer = subprocess.run(
            ["nvidia-smi", "-L"], stdin=subprocess.DEVNULL, capture_output=True, timeout=_DRIVER_SECONDS
        )
    except FileNotFoundError:
        return (), ""
    except subprocess.TimeoutExpired:
        return (), f"no answer in {_DRIVER_SECONDS} s"
    except OSError as error:
        return (), str(error)
    output = (answer.stdout + answer.stderr).decode(errors="replace").strip()
    if answer.returncode and "No devices" not in output:
        return (), output.partition("\n")[0] or f"exit code {answer.returncode}"
    return visible_gpus(output, os.environ.get("CUDA_VISIBLE_DEVICES")), ""
