"""What every benchmark shares: options, timing in turns, peak memory and tables."""

import argparse
import os
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from edgewise.timing import Race, Step, check, processor_name, race, turn, with_gradients

__all__ = ["Race", "Step", "check", "race", "with_gradients"]

COMPILED = {"compiled": None, "serial": {"cpp.threads": 1}}
"""Inductor's options. Loops for one thread need no atomic additions, and so often beat those for
several. Matrix products still use every thread."""
GPU_COMPILED = {"compiled": None, "replayed": {"triton.cudagraphs": True}}
"""The second is `mode="reduce-overhead"`, which replays a CUDA graph."""


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument(
        "--data", type=Path, help="folder of data sets; without it, generate inputs"
    )
    options.add_argument("--rounds", type=int, default=9, help="turns that each contender takes")
    return options


def add_peer_forms(options: argparse.ArgumentParser) -> None:
    options.add_argument(
        "--compile",
        nargs="*",
        choices=COMPILED,
        default=list(COMPILED),
        help="the compiled forms of the peer to race, beside its eager one",
    )


def compiled(peer: Any, forms: Iterable[str], *, dynamic: bool = False) -> dict[str, Any]:
    torch.compiler.reset()
    options = COMPILED | GPU_COMPILED
    return {form: torch.compile(peer, dynamic=dynamic, options=options[form]) for form in forms}


def describe_machine() -> None:
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "torch-geometric", "numba")
    )
    tuned = [name for name in os.environ if name.startswith("MALLOC_")]
    print(
        f"{processor_name()}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads; {packages}; "
        f"allocator: {', '.join(tuned) or 'default'}"
    )


def shortlist(steps: dict[str, Step]) -> dict[str, Step]:
    """Drop the forms of a peer that take over twice as long as its best, to save time."""
    seconds = {name: turn(step) for name, step in steps.items()}
    return {
        name: step for name, step in steps.items() if seconds[name] <= 2 * min(seconds.values())
    }


def peak_bytes(step: Step, device: torch.device | str = "cpu") -> int:
    """The most tensor memory that one call holds at a time, its results included."""
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def measure_kernel_seconds(step: Step, call_count: int = 3) -> float:
    """Return the time that one call keeps the GPU busy, without the gaps between kernels."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(call_count):
            step()
        torch.cuda.synchronize()
    events = [e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return sum(e.device_time for e in events if not e.is_user_annotation) / call_count / 1e6


def copy_bandwidth(size: int, device: str, rounds: int) -> float:
    """Bytes a second, reads and writes together, in copying `size` bytes again and again."""
    source, target = torch.zeros(2, size // 4, device=device)
    return 2 * size / race({"copy": lambda: target.copy_(source)}, rounds).seconds("copy")


def header(*columns: str) -> None:
    print()
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
