"""What a survey found, as data and as a table."""

from dataclasses import asdict, dataclass
from typing import Any

CONTENDERS = {
    "masked": "dense masked",
    "scatter": "gather-scatter",
    "kernels": "our kernels",
    "dense": "our dense",
}
"""The first two are plain PyTorch, and the others are the backends of `attention`."""
BACKENDS = ("kernels", "dense")


@dataclass(frozen=True)
class Case:
    """One graph. Each contender is in `seconds`, or in `skipped` with "time" or "memory"."""

    nodes: int
    edges: int
    density: float
    """The share of pairs that are edges; for a random graph, the share asked for."""
    seconds: dict[str, float]
    skipped: dict[str, str]
    automatic: str | None
    """The backend that `attention` chooses by itself, or None if nothing was run."""

    def fastest(self, *among: str) -> str | None:
        timed = [name for name in among or CONTENDERS if name in self.seconds]
        return min(timed, key=self.seconds.__getitem__, default=None)

    @property
    def behind(self) -> float | None:
        """The automatic choice's time over that of the faster backend, less one."""
        best = self.fastest(*BACKENDS)
        if best is None or self.automatic not in self.seconds:
            return None
        return self.seconds[self.automatic] / self.seconds[best] - 1


@dataclass(frozen=True)
class Survey:
    machine: str
    heads: int
    width: int
    inference: bool
    source: str | None
    """The name of the edge file, or None for random graphs."""
    cases: list[Case]

    @property
    def workload(self) -> str:
        passes = "forward" if self.inference else "forward and backward"
        return f"{self.heads} head{'s' * (self.heads > 1)} of {self.width}, float32, {passes}"

    def to_dict(self) -> dict[str, Any]:
        cases = [
            asdict(case) | {"fastest": case.fastest(), "behind": case.behind} for case in self.cases
        ]
        return asdict(self) | {"cases": cases}

    def table(self) -> str:
        rows = [["nodes", "density", "edges", *CONTENDERS.values(), "fastest", "automatic"]]
        rows += map(_cells, self.cases)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            f"{self.source or 'Random graphs'}: {self.workload}. Median milliseconds a call.",
            self.machine,
            "",
            *("  ".join(map(str.rjust, row, widths)) for row in rows),
            "",
        ]
        if any(case.skipped for case in self.cases):
            lines.append("(time), (memory): skipped, as it would take too much of that.")
        if behind := [case.behind for case in self.cases if case.behind is not None]:
            verdict = f"at most {max(behind):.0%} behind" if any(behind) else "always"
            lines.append(f"The automatic choice was {verdict} the faster of our backends.")
        return "\n".join(lines)


def percent(density: float) -> str:
    return f"{100 * density:.3g}%"


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.0f}" if seconds >= 0.1 else f"{1000 * seconds:.3g}"


def _cells(case: Case) -> list[str]:
    times = [
        milliseconds(case.seconds[name]) if name in case.seconds else f"({case.skipped[name]})"
        for name in CONTENDERS
    ]
    automatic = (case.automatic or "-") + (f" +{case.behind:.0%}" if case.behind else "")
    fastest = CONTENDERS.get(case.fastest() or "", "-")
    return [f"{case.nodes:,}", percent(case.density), f"{case.edges:,}", *times, fastest, automatic]
