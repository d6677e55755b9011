"""Attention and layers on this machine's GPU, forward plus backward, against each form of PyG.

It needs the library's core, Triton and PyG. Each case has its own process. Several compile at once,
and then they are timed one at a time while the others wait.
"""

import os
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import contenders, graphs, harness

MEAN_DEGREE = 20
MAX_REPLAYED_EDGES = 2_000_000
"""On larger graphs launches cost nothing, and a CUDA graph would only add copies of its inputs."""
GENERATED = [f"{size}M {kind}" for size in (1, 10, 50) for kind in ("uniform", "heavy-tailed")]
OPERATORS = {"attention": "attention", "attention, edge features": "featured_attention"}


class Case(NamedTuple):
    kind: str
    graph: str
    heads: int = 4
    head_width: int = 16

    def __str__(self) -> str:
        return f"{self.kind} | {self.graph} | {self.heads}×{self.head_width}"

    def estimate_bytes(self) -> int:
        """Return a rough bound on the memory that the case holds while it waits."""
        edge_count = int(1e6 * (int(self.graph.partition("M ")[0]) if "M " in self.graph else 0.5))
        rows_per_edge = 8 / MEAN_DEGREE + ("edge features" in self.kind)
        return 2**30 + int(edge_count * (100 + 4 * self.heads * self.head_width * rows_per_edge))


def list_cases() -> Iterator[Case]:
    yield from (Case("attention", graph) for graph in ["molecules", *graphs.GRAPHS, *GENERATED])
    for graph in ["molecules", "GitHub", "1M uniform", "1M heavy-tailed", "10M heavy-tailed"]:
        yield from (Case("attention", graph, *shape) for shape in [(8, 32), (16, 64)])
    for graph in ["molecules", "1M heavy-tailed", "10M uniform"]:
        yield Case("attention, edge features", graph)
    for shape in (8, 32), (16, 64):
        yield Case("attention, edge features", "1M heavy-tailed", *shape)
    for kind in [*contenders.ATTENTION_LAYERS, "GCN", "SAGE"]:
        for graph in ["molecules", "Cora", "tolokers", "10M heavy-tailed"]:
            yield Case(kind, graph)
        yield Case(kind, "1M uniform", 8, 32)
    yield Case("Transformer, edge features", "1M heavy-tailed")


def build_graph(name: str, data: Path | None, device: str) -> tuple[Tensor, int]:
    """Return `edge_index` and the node count."""
    if name == "molecules":  # 256 chains of 25 atoms
        atoms = torch.arange(256 * 25, device=device).view(256, 25)
        bonds = torch.stack([atoms[:, :-1].flatten(), atoms[:, 1:].flatten()])
        return graphs.both_ways(bonds), atoms.numel()
    if name in graphs.GRAPHS:
        edge_index, node_count = graphs.load_graph(name, data)
        return edge_index.to(device), node_count
    millions, kind = name.split("M ")
    edge_count = int(millions) * 10**6
    node_count = edge_count // MEAN_DEGREE
    torch.manual_seed(0)
    fractions = torch.rand(2, edge_count, device=device) ** (1 if kind == "uniform" else 3)
    ranks = (fractions * node_count).long().clamp_(max=node_count - 1)
    return torch.randperm(node_count, device=device)[ranks], node_count


@cache
def build_steps(case: Case, data: Path | None, device: str) -> contenders.Contenders:
    edge_index, node_count = build_graph(case.graph, data, device)
    is_small = edge_index.shape[1] <= MAX_REPLAYED_EDGES
    setting = contenders.Setting(
        edge_index,
        node_count,
        case.heads,
        case.head_width,
        edge_width=16 if "edge features" in case.kind else None,
        compile=list(harness.GPU_COMPILED) if is_small else ["compiled"],
        check_results=False,
    )
    if case.kind in OPERATORS:
        return contenders.operator(OPERATORS[case.kind], setting)
    return contenders.layer(case.kind.partition(",")[0], setting)


def compile_case(case: Case, data: Path | None, device: str) -> None:
    """Run the steps that compile. If the processes exhaust the memory, `time_case` repeats it."""
    with suppress(torch.OutOfMemoryError):
        ours, peers = build_steps(case, data, device)
        for name, step in (ours | peers).items():
            if name not in ("eager", "CSR"):
                step()
    torch.cuda.empty_cache()


def time_case(case: Case, data: Path | None, device: str, rounds: int) -> list[str]:
    ours, all_peers = build_steps(case, data, device)
    peers, expected = {}, ours.get("from_pyg", ours["native"])()
    for name, step in all_peers.items():
        with suppress(torch.OutOfMemoryError):
            harness.check(expected, step())
            peers[name] = step
        torch.cuda.empty_cache()
    del expected
    steps = ours | peers
    race = harness.race(steps, rounds, seconds=0.02)
    cells = []
    for name in "native", "from_pyg", "eager", "compiled", "replayed", "CSR":
        if name not in steps:
            cells.append("out of memory" if name in all_peers else "")
            continue
        kernel_seconds = harness.measure_kernel_seconds(steps[name]) if device != "cpu" else 0
        cell = f"{race.milliseconds(name)} / {1000 * kernel_seconds:.3g}"
        if name != "replayed":  # its memory is allocated once, when the graph is recorded
            cell += f" / {harness.peak_bytes(steps[name], device) / 1e6:,.0f}"
        if name in peers:
            cell += ": " + ", ".join(f"{race.speedup(form, name):.1f}×" for form in ours)
        cells.append(cell)
    return cells


def split_into_groups(cases: list[Case], job_count: int, max_bytes: int) -> Iterator[list[Case]]:
    group: list[Case] = []
    for case in sorted(cases, key=Case.estimate_bytes):
        if group and (
            len(group) == job_count or sum(map(Case.estimate_bytes, [*group, case])) > max_bytes
        ):
            yield group
            group = []
        group.append(case)
    yield group


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", default="", help="a regular expression for the first columns")
    parser.add_argument(
        "--jobs", type=int, default=min(16, os.cpu_count() or 1), help="processes that compile"
    )
    options = parser.parse_args()
    device, total_bytes = options.device, 2**32
    if device != "cpu" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA GPU on this machine.")
    harness.describe_machine()
    if device != "cpu":
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        bandwidth = harness.copy_bandwidth(2**30, device, options.rounds)
        torch.cuda.empty_cache()
        print(f"{torch.cuda.get_device_name(device)} copies {bandwidth / 1e9:,.0f} GB/s.")
    print("Cells are wall ms / kernel ms / peak MB, then the speed-up of each of our forms.")
    harness.header(
        "Step", "Graph", "Heads", "Native", "`from_pyg`", "Eager", "Compiled", "Replayed", "CSR"
    )
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    cases = [case for case in list_cases() if re.search(options.only, str(case))]
    if not cases:
        sys.exit(f"--only {options.only!r} matches no case.")
    has_failed = False
    for group in split_into_groups(cases, options.jobs, total_bytes // 2):
        with ExitStack() as stack:
            workers = {
                case: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
                for case in group
            }
            wait([workers[case].submit(compile_case, case, options.data, device) for case in group])
            for case, worker in workers.items():
                try:
                    result = worker.submit(time_case, case, options.data, device, options.rounds)
                    harness.row(case, *result.result())
                    worker.submit(release_memory).result()
                except Exception as error:  # a crash or a wrong result fails this case only
                    has_failed = True
                    harness.row(case, repr(error))
                    worker.shutdown()
    sys.exit(has_failed)


def release_memory() -> None:
    build_steps.cache_clear()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
