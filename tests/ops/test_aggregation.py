"""`aggregate`, `reduce_edges` and `softmax` on every backend."""

import math
from functools import partial

import pytest
import torch
from cases import (
    BACKENDS,
    GRAPHS,
    KERNELS,
    any_graph,
    assert_matches_reference,
    complete,
    drawn,
    edges,
    seeds,
    with_gradients,
)
from torch.testing import assert_close

import edgewise as ew
from edgewise.ops import aggregate_rectified

REDUCTIONS = ["sum", "mean", "max", "min"]


def small_numbers(*shape):
    """Few distinct values, so that extremes tie."""
    return drawn(torch.randint, -3, 4, shape, seed=len(shape)) / 2


def check_all(graph, reduce, dtype, backend, width=7):
    x, weight = small_numbers(graph.num_sources, width), small_numbers(graph.num_edges)
    aggregate = partial(ew.aggregate, graph=graph, reduce=reduce)
    assert_matches_reference(aggregate, {"x": x}, dtype, backend)
    assert_matches_reference(aggregate, {"x": x, "weight": weight}, dtype, backend)
    only_weight = {"weight": weight}
    assert_matches_reference(
        lambda weight: aggregate(x.to(weight), weight=weight), only_weight, dtype, backend
    )
    messages = {"messages": small_numbers(graph.num_edges, 1, width)}
    reduce_edges = partial(ew.reduce_edges, graph=graph, reduce=reduce)
    assert_matches_reference(reduce_edges, messages, dtype, backend)
    if reduce in ("sum", "mean"):
        inputs = {"x": x, "edge_features": small_numbers(graph.num_edges, width)}
        rectified = partial(aggregate_rectified, graph=graph, reduce=reduce)
        assert_matches_reference(rectified, inputs, dtype, backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("reduce", "expected", "gradient"),
    [
        ("sum", -2, [1, 2, 1]),
        ("mean", -2 / 3, [1 / 3, 2 / 3, 1 / 3]),
        ("max", 0, [1 / 2, 2 / 2, 0]),
        ("min", -2, [0, 0, 1]),
    ],
)
def test_hand_computed(reduce, expected, gradient, backend):
    x = torch.tensor([[0.0], [0.0], [-2.0]], requires_grad=True)
    graph = edges([[0, 1], [1, 1], [2, 1]], 3)
    with ew.backend(backend):
        out = ew.aggregate(x, graph, reduce=reduce, weight=torch.tensor([1.0, 2.0, 1.0]))
    out.sum().backward()
    assert_close(out[:, 0], torch.tensor([0.0, expected, 0.0]))
    assert_close(x.grad[:, 0], torch.tensor(gradient).float())


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("name", GRAPHS)
def test_awkward_graphs(name, reduce, backend):
    check_all(GRAPHS[name], reduce, torch.float32, backend)


@pytest.mark.parametrize("backend", KERNELS)
@seeds
def test_any_graph(backend, seed):
    check_all(any_graph(seed), REDUCTIONS[seed // 2 % 4], torch.float64, backend)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("reduce", ["mean", "min"])
@pytest.mark.parametrize(
    ("dtype", "width"),
    [(torch.float32, 0), (torch.float32, 263), (torch.bfloat16, 7), (torch.float16, 7)],
    ids=str,
)
def test_types_and_widths(dtype, width, reduce, backend):
    check_all(GRAPHS["hub"], reduce, dtype, backend, width)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_half_precision_number_is_read_exactly(dtype):
    x = torch.arange(-(2**15), 2**15 + 5).to(torch.int16).view(dtype).view(-1, 7)
    assert_close(ew.aggregate(x, complete([1] * len(x))), x, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_nan_and_infinity_pass_through(reduce, backend):
    graph = edges([[0, 0]] * 3 + [[0, 1], [0, 2]], 3)
    with ew.backend(backend):
        out = ew.reduce_edges(
            torch.tensor([1, math.nan, 2, -math.inf, math.inf]), graph, reduce=reduce
        )
    assert_close(out, torch.tensor([math.nan, -math.inf, math.inf]), equal_nan=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("weighted", [False, True])
def test_first_and_second_derivatives_numerically(weighted, reduce, backend):
    graph = GRAPHS["complete"]
    torch.manual_seed(0)
    x, weight = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(11, 7), 121])

    def call(x, weight=None):
        with ew.backend(backend):
            return ew.aggregate(x, graph, reduce=reduce, weight=weight).square()

    leaves = (x, weight) if weighted else (x,)
    assert torch.autograd.gradcheck(call, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True)


def test_a_sum_leaves_its_input_and_result_free_to_change():
    leaf = torch.ones(11, 7, requires_grad=True)
    x = leaf * 1
    x += ew.aggregate(x, GRAPHS["complete"]).relu_()
    x.sum().backward()
    assert_close(leaf.grad, torch.full((11, 7), 12.0))


@pytest.mark.parametrize("backend", KERNELS)
@seeds
def test_softmax(backend, seed):
    graph = any_graph(seed)
    scores = {"scores": 9 * small_numbers(graph.num_edges, 3, 1)}
    assert_matches_reference(partial(ew.softmax, graph=graph), scores, torch.float64, backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_softmax_gives_removed_edges_nothing(backend):
    graph = edges([[0, 0], [0, 1], [0, 0], [0, 0]], 2)
    scores = {"scores": torch.tensor([0, -math.inf, math.log(3), -math.inf])}
    found = with_gradients(partial(ew.softmax, graph=graph), scores, torch.float32, backend)
    assert_close(found["out"].float(), torch.tensor([0.25, 0, 0.75, 0]))
    assert found["scores"].isfinite().all()
    assert not found["scores"][1::2].any()


@pytest.mark.skipif("numba" not in KERNELS, reason="tests the CPU kernels' own exponential")
@pytest.mark.parametrize(
    ("dtype", "lowest"), [(torch.float32, -86), (torch.float64, -700)], ids=str
)
def test_the_exponential_is_accurate_over_its_range(dtype, lowest):
    gaps = torch.linspace(lowest, 0, 6000, dtype=dtype).view(-1, 3)
    scores = torch.stack([torch.zeros_like(gaps), gaps], dim=1).flatten(0, 1)
    found = ew.softmax(scores, complete([1] * 2000, source_sizes=[2] * 2000))
    assert_close(
        found[1::2], gaps.double().sigmoid().to(dtype), rtol=4 * torch.finfo(dtype).eps, atol=0
    )
