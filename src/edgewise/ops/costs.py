"""Whether dense attention or our kernels take less time on a CPU, estimated from shapes alone.

Each backend's time is a sum of amounts of work, each at its price. To measure the prices again, run
`python -m benchmarks.dispatch --write`.
"""

import json
from pathlib import Path
from typing import NamedTuple

import torch

from edgewise.graph import Graph, band_of, packing_of
from edgewise.graph.packing import SIZE_LIMIT, Band
from edgewise.ops.dense.rectangles import strip_height

PRICE_LIST = Path(__file__).with_name("prices.json")
MEASURED_THREADS = 2
CAUSAL_BLOCK = 512
"""PyTorch skips the pairs above a causal diagonal in blocks of this many sources."""
CACHED_SCORES = 2**21
"""The time for an edge rises from about here on."""
LEAST_FILL = 0.04
"""An edge list with fewer of the pairs goes to the kernels with no estimate made."""


class KernelWork(NamedTuple):
    """All but `calls` is per thread."""

    calls: float
    edges: float
    listed_edges: float
    scores: float
    """Edges × heads."""
    uncached_scores: float
    """Backward keeps a number for each score of an edge list, and writes them out of order."""
    products: float
    """Edges × heads × width."""
    biases: float
    numbers: float
    """Nodes × heads × width."""


class DenseWork(NamedTuple):
    """From `matrices` on, it is per thread."""

    calls: float
    masked_calls: float
    further_rectangles: float
    biases: float
    matrices: float
    """Items or strips × heads."""
    rows: float
    """Targets × heads."""
    numbers: float
    copied_numbers: float
    scores: float
    """Pairs × heads."""
    masked_scores: float
    products: float
    waiting: float
    """Backward gives each matrix to one thread: these are the products that the others sit out."""


def prices_on(processor: str) -> dict[str, tuple[KernelWork, DenseWork]]:
    """Nanoseconds for each unit of work in float32, in "training" and in "inference"."""
    modes = json.loads(PRICE_LIST.read_bytes())[processor]
    return {
        mode: (KernelWork(**prices["kernels"]), DenseWork(**prices["dense"]))
        for mode, prices in modes.items()
    }


# On AMD's processors, which alone have SSE4a, MKL's products run at the speed of AVX2 even where
# our kernels use AVX-512. Those prices were fitted on two cores of Zen 5, the "even" ones on Zen 3.
_FEATURES = torch.cpu.get_capabilities()
PROCESSOR = "narrow BLAS" if _FEATURES.get("sse4a") and _FEATURES.get("avx512_f") else "even"
PRICES = prices_on(PROCESSOR)


class Call(NamedTuple):
    """All that the choice depends on. Totals stand for a batch's runs, however many they are."""

    items: int
    runs: int
    targets: int
    sources: int
    pairs: int
    edges: int
    band: Band | None
    heads: int
    width: int
    bias_heads: int
    threads: int


def describe(graph: Graph, heads: int, width: int, bias_heads: int, threads: int) -> Call:
    packing = packing_of(graph)
    return Call(
        packing.target_sizes.shape[0],
        packing.num_runs,
        packing.num_targets,
        packing.num_sources,
        packing.num_pairs,
        graph.num_edges,
        band_of(graph),
        heads,
        width,
        bias_heads,
        threads,
    )


def dense_is_faster(call: Call, training: bool) -> bool:
    kernel_prices, dense_prices = PRICES["training" if training else "inference"]
    return _total(dense_work(call), dense_prices) < _total(kernel_work(call), kernel_prices)


def kernel_work(call: Call) -> KernelWork:
    edges = call.edges / call.threads
    listed = edges if call.band is None else 0
    return KernelWork(
        calls=1,
        edges=edges,
        listed_edges=listed,
        scores=edges * call.heads,
        uncached_scores=max(listed * call.heads - CACHED_SCORES / call.threads, 0),
        products=edges * call.heads * call.width,
        biases=edges if call.bias_heads else 0,
        numbers=(call.targets + call.sources) * call.heads * call.width / call.threads,
    )


def dense_work(call: Call) -> DenseWork:
    items, runs, targets, sources, pairs, edges, band, heads, width, bias_heads, threads = call
    rectangles, together, masked = runs, items / runs, True
    if band is None or bias_heads:
        pass
    elif edges == pairs:
        masked = False
    elif band.before == SIZE_LIMIT and targets == sources:
        masked, pairs = False, min(pairs, edges + targets * CAUSAL_BLOCK // 2)
    else:
        height = strip_height(edges // max(targets, 1))
        rectangles *= -(-targets // (items * height))
        pairs = min(pairs, edges + targets * height)
    share = heads / threads
    numbers, scores = (targets + sources) * share * width, pairs * share
    return DenseWork(
        calls=1,
        masked_calls=1 if masked else 0,
        further_rectangles=rectangles - 1,
        biases=edges * bias_heads,
        matrices=rectangles * together * share,
        rows=targets * share,
        numbers=numbers,
        copied_numbers=numbers if rectangles > 1 else 0,
        scores=scores,
        masked_scores=scores if masked else 0,
        products=scores * width,
        waiting=scores * width * max(threads / (together * heads) - 1, 0),
    )


def _total(work: tuple[float, ...], prices: tuple[float, ...]) -> float:
    return sum([amount * price for amount, price in zip(work, prices, strict=True)])
