"""Chooses between a back end and host memory, and connects the back end."""

import json
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from halay._errors import list_ranks
from halay._transport.devices.streams import interface_of, settle_on
from halay._transport.installed import has_backend
from halay._transport.torch_group import NO_TIMEOUT, TorchGroup, connect_gloo

# In place of a back end's name, this asks for host memory.
HOST = "host"


class Offer(NamedTuple):
    """What one member tells the others."""

    backend: str
    is_installed: bool
    # Equal for members that use the same device. Empty if they may.
    identity: str


def exchange_offers(backend: str, device: torch.device, exchange: Callable[[bytes], Sequence[bytes]]) -> list[Offer]:
    offer = Offer(backend, backend != HOST and has_backend(backend), identify(device))
    return [Offer(*json.loads(post)) for post in exchange(json.dumps(offer).encode())]


def find_obstacle(offers: Sequence[Offer], ranks: Sequence[int]) -> str | None:
    """Why the members cannot use their back end, and what would help."""
    backend = offers[0].backend
    for offer, rank in zip(offers, ranks, strict=True):
        if offer.backend != backend:
            return (
                f"rank {ranks[0]} asks for {backend} and rank {rank} for {offer.backend}. "
                "Give HALAY_DEVICE_BACKENDS one value on all ranks."
            )
    if backend == HOST:
        return "HALAY_DEVICE_BACKENDS asks for that."
    if lacking := [rank for offer, rank in zip(offers, ranks, strict=True) if not offer.is_installed]:
        return f"PyTorch has no {backend} back end on {list_ranks(lacking)}. Install a build of PyTorch that has it."
    users: dict[str, list[int]] = {}
    for offer, rank in zip(offers, ranks, strict=True):
        users.setdefault(offer.identity, []).append(rank)
    for identity, sharing in users.items():
        if identity and len(sharing) > 1:
            return (
                f"{list_ranks(sharing)} use the same device, which {backend} refuses. "
                "Give each rank the device numbered hvd.local_rank()."
            )
    return None


def identify(device: torch.device) -> str:
    if not hasattr(interface_of(device), "get_device_properties"):
        return ""
    uuid = getattr(interface_of(device).get_device_properties(device), "uuid", None)
    if uuid is not None:
        return str(uuid)
    if device.type != "cuda":  # Some variable of the vendor's may make each rank's own device its number 0.
        return ""
    return f"{socket.gethostname()} {os.environ.get('CUDA_VISIBLE_DEVICES', '')} {device}"


def connect(name: str, device: torch.device, ranks: Sequence[int], me: int, address: str, store: Any) -> TorchGroup:
    """Blocks until all members are connected, because the store serves only until then."""
    settle_on(device)
    if name == "gloo":
        return connect_gloo(store, me, len(ranks), address)
    group = TorchGroup((_create_nccl if name == "nccl" else _create_registered)(name, store, ranks, me))
    # A back end connects in its first collective.
    group.allreduce(torch.zeros(1, dtype=torch.float32, device=device)).wait()
    return group


def _create_nccl(name: str, store: Any, ranks: Sequence[int], me: int) -> Any:
    nccl = dist.ProcessGroupNCCL
    # At a high priority, a bucket's kernel does not queue behind those of backward().
    options = nccl.Options(is_high_priority_stream=True)
    options._timeout = NO_TIMEOUT
    if hasattr(options, "global_ranks_in_group"):
        options.global_ranks_in_group = list(ranks)
    return nccl(store, me, len(ranks), options)


def _create_registered(name: str, store: Any, ranks: Sequence[int], me: int) -> Any:
    """One that was added with `torch.distributed.Backend.register_backend`."""
    plugin = dist.Backend._plugins.get(name.upper())
    if plugin is None:
        raise RuntimeError("Halay can use nccl, gloo, and back ends that are added with Backend.register_backend.")
    if not plugin.extended_api:
        return plugin.creator_fn(store, me, len(ranks), NO_TIMEOUT)
    options = torch._C._distributed_c10d._DistributedBackendOptions()
    options.store, options.group_rank, options.group_size, options.timeout = store, me, len(ranks), NO_TIMEOUT
    options.group_id = f"halay {list_ranks(list(ranks))}"
    options.global_ranks_in_group = list(ranks)
    return plugin.creator_fn(options, None)
