"""`--check-build`: what this installation can do, in the table that Horovod's users and scripts know."""

import importlib
import importlib.util

from halay._transport import mpi_library
from halay._transport.installed import has_backend
from halay._version import VERSION

# Each framework's label, and the modules that must exist: the framework and Halay's binding for it.
_FRAMEWORKS = {
    "TensorFlow": ("tensorflow", "halay.tensorflow"),
    "PyTorch": ("torch", "halay.torch"),
    "MXNet": ("mxnet", "halay.mxnet"),
    "Keras": ("keras", "halay.keras"),
    "JAX": ("jax", "halay.jax"),
    "NumPy": ("numpy", "halay.numpy"),
}


def describe_build() -> str:
    try:
        core, detail = True, f"{importlib.import_module('halay._native').kernels()} kernels"
    except ImportError as error:
        core, detail = False, f"the native core does not load; reinstall Halay: {error}"
    try:
        gloo, nccl, torch_problem = has_backend("gloo"), has_backend("nccl"), ""
    except (ImportError, OSError) as error:
        gloo, nccl, torch_problem = False, False, f"PyTorch is installed, but does not load: {error}"
    libraries = {"MPI": core and mpi_library.is_installed(), "Gloo": core and gloo}
    sections = {
        "Frameworks": {
            label: core and all(map(importlib.util.find_spec, modules)) for label, modules in _FRAMEWORKS.items()
        },
        "Controllers": {**libraries, "Halay": core},
        "Tensor Operations": {
            "NCCL": core and nccl,
            **dict.fromkeys(("DDL", "CCL"), False),
            **libraries,
            f"Shared memory ({detail})": core,
        },
    }
    sections["Frameworks"]["PyTorch"] &= not torch_problem
    lines = [f"Halay v{VERSION}:"]
    for title, rows in sections.items():
        lines += ["", f"Available {title}:"]
        lines += [f"    [{'X' if available else ' '}] {label}" for label, available in rows.items()]
    return "\n".join([*lines, "", torch_problem] if torch_problem else lines)
