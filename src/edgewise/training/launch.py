"""What torchrun tells a process through its environment, and how the processes find each other."""

import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from edgewise.data.errors import InputError

_VARIABLES = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
_SECONDS_BETWEEN_LOOKS = 0.01
_SECONDS_TO_START = 1800  # as long as PyTorch waits


def is_one_of_several() -> bool:
    """Whether there are other processes to train with: in the caller's group, or by torchrun."""
    if os.environ.get("EDGEWISE_DISTRIBUTED") == "0" or not dist.is_available():
        return False
    if dist.is_initialized():
        return dist.get_world_size() > 1
    return os.environ.keys() >= _VARIABLES and int(os.environ["WORLD_SIZE"]) > 1


def is_restart() -> bool:
    """Whether torchrun has started this machine's processes again after a failure."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


def take_local_gpu(device: torch.device) -> None:
    """Make a plain "cuda" mean this process's own GPU."""
    if device.type != "cuda":
        return
    index = device.index
    if index is None:
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if index >= (gpus := torch.cuda.device_count()):
        raise InputError(
            f"Each process needs a GPU of its own, and this machine has {gpus}. "
            f"Use --nproc-per-node {gpus} for torchrun, or --device cpu."
        )
    torch.cuda.set_device(index)


@contextmanager
def process_group() -> Iterator[dist.ProcessGroup]:
    """A group of all the processes, which leaves any group of the caller's as it was."""
    nccl = torch.cuda.is_available() and dist.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
    hook = sys.excepthook  # PyTorch wraps it once more for each group that it starts
    group: Any  # the annotations allow None and a sentinel for non-members, and neither occurs
    if dist.is_initialized():
        group = dist.new_group(backend=backend)
    else:
        store, rank, size = _rendezvous(*(os.environ[name] for name in _VARIABLES))
        store = dist.PrefixStore(_fresh_name(store, rank, size), store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        group = dist.group.WORLD
    try:
        yield group
    finally:
        dist.destroy_process_group(group)
        sys.excepthook = hook


@cache
def _rendezvous(*environment: str) -> tuple[dist.Store, int, int]:
    """Kept open: without torchrun, the first process serves the store, and must not close it."""
    return next(dist.rendezvous("env://"))


def _fresh_name(store: dist.Store, rank: int, size: int) -> str:
    """A name that all the processes now running share, and that no earlier ones used.

    torchrun keeps its store across restarts, so under a fixed name Gloo would read the addresses
    of dead processes. The count of restarts will not do: each machine keeps its own.
    """
    name = f"edgewise/{secrets.token_hex(8)}"
    if rank:
        store.set(f"edgewise/{rank}", name)
        agreed = store.get(name).decode()
        store.set(f"{agreed}/{rank}", "heard")
        return agreed
    for other in range(1, size):
        deadline = time.monotonic() + _SECONDS_TO_START
        while not store.check([f"{name}/{other}"]):
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"Process {other} did not start.")
            store.set(store.get(f"edgewise/{other}").decode(), name)
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    return name
