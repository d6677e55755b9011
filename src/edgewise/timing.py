"""Timing contenders in turns, after checking that they agree."""

import platform
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Step = Callable[[], Any]

TURN_SECONDS = 0.05
"""A turn repeats a short step for this long, so that it runs with its own data in the caches."""
SETTLING_SECONDS = 0.1
"""A turn's first call pays for the last contender, whose memory the allocator may only then give
back. If it is shorter than this, it does not count."""


@dataclass(frozen=True)
class Race:
    """Seconds per call, for each contender in each round."""

    rounds: dict[str, list[float]]

    def seconds(self, name: str) -> float:
        return statistics.median(self.rounds[name])

    def fastest(self, names: Iterable[str]) -> str:
        return min(names, key=self.seconds)

    def ratios(self, ours: str, peer: str) -> list[float]:
        return [
            slow / fast for fast, slow in zip(self.rounds[ours], self.rounds[peer], strict=True)
        ]

    def speedup(self, ours: str, peer: str) -> float:
        return statistics.median(self.ratios(ours, peer))

    def summary(self, ours: str, peer: str) -> str:
        """The median ratio of the rounds, with its quartiles."""
        low, median, high = statistics.quantiles(self.ratios(ours, peer), n=4)
        return f"{median:.2f}× ({low:.2f}–{high:.2f})"

    def milliseconds(self, name: str) -> str:
        return f"{1000 * self.seconds(name):.4g}"


def race(steps: dict[str, Step], rounds: int, seconds: float = TURN_SECONDS) -> Race:
    """Warm up, then let the contenders take turns, so that noise falls on all alike."""
    for step in steps.values():
        step()
        turn(step, seconds)
    return take_turns(steps, rounds, seconds)


def take_turns(steps: dict[str, Step], rounds: int, seconds: float = TURN_SECONDS) -> Race:
    """Race contenders that are already warm."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            times[name].append(turn(step, seconds))
    return Race(times)


def turn(step: Step, seconds: float = TURN_SECONDS) -> float:
    """The median time of a call, among as many as fill `seconds`, and three if they are short."""
    end = time.perf_counter() + seconds
    first = _once(step)
    calls = [first if first >= SETTLING_SECONDS else _once(step)]
    while time.perf_counter() < end or (len(calls) < 3 and min(first, *calls) < 2 * seconds):
        calls.append(_once(step))
    return statistics.median(calls)


def _once(step: Step) -> float:
    start = time.perf_counter()
    step()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def check(ours: Any, theirs: Any, *, tolerance: float = 1e-3) -> None:
    """Compare tensors, or sequences of them, relative to the largest entry of any."""
    ours, theirs = ([x] if isinstance(x, torch.Tensor) else list(x) for x in (ours, theirs))
    scale = max(float(x.detach().abs().max()) for x in theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * scale)


def with_gradients(function: Callable[[], torch.Tensor], inputs: Sequence[torch.Tensor]) -> Step:
    """A step that runs forward and backward, and returns the result and the gradients."""
    upstream: list[torch.Tensor] = []

    def step() -> tuple[torch.Tensor, ...]:
        out = function()
        if not upstream:
            generator = torch.Generator(out.device).manual_seed(0)
            upstream.append(torch.randn(out.shape, generator=generator, device=out.device).to(out))
        return out, *torch.autograd.grad(out, inputs, upstream[0])

    return step


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()
