"""What each framework needs of an image, and what its launcher expects of a cluster."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from halay._config import CLUSTER_HOSTFILE

# The values are words of the shell, in which the node's login has set NNODES and NODE_RANK.
_TORCHRUN = {
    "MASTER_ADDR": "{launcher}",
    "MASTER_PORT": "{port}",
    "NNODES": "$NNODES",
    "NODE_RANK": "$NODE_RANK",
    "NPROC_PER_NODE": "{slots}",
}
_MEGATRON = {"NUM_NODES": "$NNODES", "GPUS_PER_NODE": "{slots}", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}

_FIXES = {
    "program:sshd": "Install OpenSSH's server, which Debian calls openssh-server",
    "program:ssh": "Install OpenSSH's client",
    "program:horovodrun": "Install Halay in it",
    "program:pdsh": "Install the system's pdsh package, through which DeepSpeed starts its ranks",
    "module:horovod": "Install Halay in it",
    "module:torch": "Run `pip install torch` in it",
    "module:deepspeed": "Run `pip install deepspeed` in it",
    "module:megatron": "Run `pip install megatron-core` in it",
}
_OF_EVERY_NODE = ("program:sshd", "program:ssh")


class Framework(NamedTuple):
    title: str
    own_needs: tuple[str, ...]
    example: str  # What starts a job, typed on the launcher node.
    variables: Mapping[str, str]
    other_hostfile: str = ""  # Where its launcher looks when it is given none.

    @property
    def needs(self) -> tuple[str, ...]:
        """As `node/check_image.py` takes them."""
        return self.own_needs + _OF_EVERY_NODE


FRAMEWORKS = {
    "horovod": Framework(
        "Horovod",
        ("module:horovod", "program:horovodrun"),
        f"horovodrun -np {{ranks}} --hostfile {CLUSTER_HOSTFILE} python train.py",
        {},
    ),
    "pytorch": Framework("PyTorch", ("module:torch",), "on-all-nodes torchrun train.py", _TORCHRUN),
    "deepspeed": Framework(
        "DeepSpeed",
        ("module:torch", "module:deepspeed", "program:pdsh"),
        f"deepspeed --hostfile {CLUSTER_HOSTFILE} train.py",
        {"PDSH_RCMD_TYPE": "ssh"},
        "/job/hostfile",
    ),
    "megatron": Framework(
        "Megatron-LM",
        ("module:torch", "module:megatron"),
        "on-all-nodes torchrun pretrain_gpt.py",
        _TORCHRUN | _MEGATRON,
    ),
}
ALL_NEEDS = tuple(_FIXES)


def supported_despite(missing: Collection[str]) -> list[str]:
    """Only Python's packages count: a missing program is better explained than hidden."""
    lacking = {need for need in missing if need.startswith("module:")}
    return [name for name, framework in FRAMEWORKS.items() if lacking.isdisjoint(framework.needs)]


def explain_missing(image: str, framework: str, missing: Collection[str]) -> str:
    names = ", ".join(need.partition(":")[2] for need in missing)
    fixes = " ".join(dict.fromkeys(f"{_FIXES[need]}." for need in missing))
    return f"A {FRAMEWORKS[framework].title} cluster needs {names}, which the image {image} lacks. {fixes}"
