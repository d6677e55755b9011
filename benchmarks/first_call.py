"""The first forward and backward in a process: compiling, then loading from the disk cache."""

import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks import harness

PROGRAM = """
import time, torch
rows = [torch.randn(100, 4, 16, requires_grad=True) for _ in range(3)]
start = time.perf_counter()
import edgewise as ew
graph = ew.Graph.from_edges(torch.randint(100, (2, 500)), 100)
built = time.perf_counter()
ew.attention(*rows, graph).sum().backward()
print(built - start, time.perf_counter() - built)
"""


def first_call(cache: str) -> list[float]:
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    return [float(word) for word in printed.split()]


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    harness.describe_machine()
    harness.header("Cache", "Import and first graph, s", "First forward and backward, s")
    with tempfile.TemporaryDirectory() as cache:
        for name, runs in ("empty", 1), ("filled", options.rounds):
            times = zip(*(first_call(cache) for _ in range(runs)), strict=True)
            harness.row(name, *(f"{statistics.median(part):.2f}" for part in times))


if __name__ == "__main__":
    main()
