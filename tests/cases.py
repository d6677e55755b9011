"""Graphs and comparisons that the operator and layer tests share."""

import os
import random
from importlib.util import find_spec

import pytest
import torch

import edgewise as ew

DEVICE = os.environ.get("EDGEWISE_TEST_DEVICE", "cpu")
"""Where the operator suite runs. On the CPU, Triton's kernels run in its interpreter."""
KERNELS = ["numba"] * (DEVICE == "cpu") + ["triton"] * (find_spec("triton") is not None)
BACKENDS = ["reference", *KERNELS]

seeds = pytest.mark.parametrize("seed", range(20))


def drawn(draw, *arguments, seed=0, **options):
    """Random numbers that are the same on every device."""
    generator = torch.Generator().manual_seed(seed)
    return draw(*arguments, generator=generator, device="cpu", **options).to(DEVICE)


def complete(*arguments, **options):
    return ew.Graph.complete(*arguments, **options).to(DEVICE)


def listed(sources, targets, edges, seed=0):
    ends = [
        drawn(torch.randint, n, (edges,), seed=2 * seed + side)
        for side, n in enumerate((sources, targets))
    ]
    return ew.Graph.from_edges(torch.stack(ends), (sources, targets))


def edges(pairs, nodes, **options):
    return ew.Graph.from_edges(
        torch.tensor(pairs, device=DEVICE).long().view(-1, 2).T, nodes, **options
    )


LISTED = {
    "no nodes": edges([], 0),
    "no edges": edges([], 5),
    "no sources": edges([], (0, 3)),
    "loops, repeats and isolated nodes": edges([[0, 0], [1, 0], [1, 0], [0, 2], [2, 2]], 5),
    "hub": edges([[n, 0] for n in range(701)] + [[0, n] for n in range(701)], 701),
    "bipartite": listed(13, 7, 43),
    "many spans": listed(211, 223, 2003),
}
COMPLETE = {
    "complete": complete(11),
    "packed": complete([5, 5, 0, 1, 7]),
    "causal": complete([7, 3], causal=True),
    "window": complete([13, 2], window=3),
    "cross": complete([3, 4, 2, 0], source_sizes=[7, 0, 5, 2]),
    "decoding": complete([1, 3, 7], source_sizes=[5, 7, 3], causal=True),
    "causal window": complete([11, 5], source_sizes=[6, 9], causal=True, window=4),
    "too dense to buffer": complete(139),
}
GRAPHS = LISTED | COMPLETE


def complete_options(seed):
    draw = random.Random(seed)
    items = draw.randint(1, 4)
    return {
        "sizes": draw.choices(range(10), k=items),
        "source_sizes": draw.choice([None, draw.choices(range(10), k=items)]),
        "causal": draw.random() < 0.5,
        "window": draw.choice([None, draw.randint(1, 6)]),
    }


def listed_graph(seed):
    draw = random.Random(seed)
    return listed(draw.randint(1, 20), draw.randint(1, 20), draw.randint(0, 90), seed)


def any_graph(seed):
    return listed_graph(seed) if seed % 2 else complete(**complete_options(seed))


def some_of(seed, *names):
    draw = random.Random(-seed - 1)
    return [name for name in names if draw.random() < 0.5]


def with_gradients(function, inputs, dtype, backend):
    """The result and each input's gradient, in float64, with dropout seeded."""
    leaves = {name: x.to(dtype, copy=True).requires_grad_() for name, x in inputs.items()}
    torch.manual_seed(1)
    with ew.backend(backend):
        out = function(**leaves)
    assert out.dtype == dtype
    # Quarters are exact in every type.
    upstream = drawn(torch.randint, -8, 9, out.shape) / 4
    gradients = torch.autograd.grad(out, list(leaves.values()), upstream.to(dtype))
    return {name: x.double() for name, x in zip(["out", *leaves], [out, *gradients], strict=True)}


def assert_matches_reference(function, inputs, dtype, backend):
    """Allow four times the reference's own error in `dtype`, plus a few roundings."""
    inputs = {name: x.to(dtype) for name, x in inputs.items()}
    exact = with_gradients(function, inputs, torch.float64, "reference")
    plain = with_gradients(function, inputs, dtype, "reference")
    found = with_gradients(function, inputs, dtype, backend)
    roundings = {8: 2000, 4: 30, 2: 1}[dtype.itemsize]
    largest = max([1.0, *(x.abs().max().item() for x in exact.values() if x.numel())])
    for name, expected in exact.items():
        own_error = (plain[name] - expected).abs().max().item() if expected.numel() else 0
        allowed = 4 * own_error + roundings * torch.finfo(dtype).eps * largest
        torch.testing.assert_close(
            found[name],
            expected,
            rtol=0,
            atol=allowed,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def attention_inputs(graph, extras=(), heads=3, key_width=5, value_width=7):
    shapes = {
        "query": (graph.num_targets, heads, key_width),
        "key": (graph.num_sources, heads, key_width),
        "value": (graph.num_sources, heads, value_width),
        "bias": (graph.num_edges, heads),
        "edge_key": (graph.num_edges, heads, key_width),
        "edge_value": (graph.num_edges, heads, value_width),
        "weight": (heads, key_width),
    }
    return {
        name: drawn(torch.randn, shapes[name], dtype=torch.float64, seed=seed)
        for seed, name in enumerate(("query", "key", "value", *extras))
    }


def attention_on(graph, operator=ew.attention, **fixed):
    """The operator as a function of tensors alone; a `weight` makes the score additive."""

    def call(weight=None, **tensors):
        score = {} if weight is None else {"score": ew.Additive(weight, 0.3)}
        return operator(graph=graph, **tensors, **score, **fixed)

    return call
