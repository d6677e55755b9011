"""The dense backend on listed edges, biases and strips, and when it is chosen."""

import math
import weakref

import pytest
import torch
from cases import (
    COMPLETE,
    DEVICE,
    GRAPHS,
    any_graph,
    assert_matches_reference,
    attention_inputs,
    attention_on,
    complete,
    drawn,
    edges,
    listed,
    seeds,
    with_gradients,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import edgewise as ew
from edgewise.ops import costs, dispatch
from edgewise.ops.dense import cpu, masks

on_the_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="only a CPU's choice looks for NaN")

PACKED = ew.Graph.batch(
    [listed(5, 7, 30), listed(5, 7, 9, 1), edges([], (0, 2)), edges([], (3, 0)), listed(19, 3, 70)]
)
STRIPS = {
    "window": complete([75, 75, 3, 41], window=9),
    "late targets": complete([70, 33], source_sizes=[101, 34], causal=True),
    "early targets": complete([101], source_sizes=[35], window=4),
}
EVERY_GRAPH = GRAPHS | STRIPS | {"packed lists": PACKED, "even": complete([9, 9], causal=True)}


@pytest.fixture(params=["at once", "by rectangles", "general"])
def each_form(request, monkeypatch):
    """The general form is what GPUs and traced code run."""
    if request.param == "general":
        monkeypatch.setattr(cpu, "serves", lambda x: False)
    if request.param == "by rectangles":
        monkeypatch.setattr(cpu, "has_saved_tensor_hooks", lambda: True)


def inputs_for(graph):
    return attention_inputs(graph, value_width=5)


def chosen(graph, heads=8, width=64, *, bias=None):
    query = torch.zeros(graph.num_targets, heads, width, requires_grad=True)
    key = torch.zeros(graph.num_sources, heads, width)
    return dispatch.for_attention(query, key, key, graph, ew.Dot(), bias, False, 0.0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", EVERY_GRAPH)
def test_awkward_graphs(name, dtype, each_form):
    graph = EVERY_GRAPH[name]
    assert_matches_reference(attention_on(graph), inputs_for(graph), dtype, "dense")


@seeds
def test_a_fixed_bias_with_removed_edges(seed, each_form):
    graph = any_graph(seed) if seed else PACKED
    bias = drawn(torch.randn, graph.num_edges, 3 if seed % 3 else 1, dtype=torch.float64) * 30
    bias[bias < 0] = -math.inf
    call = attention_on(graph, bias=bias)
    assert_matches_reference(call, inputs_for(graph), torch.float64, "dense")


@on_the_cpu
def test_the_lowest_finite_bias_keeps_its_edge():
    graph = GRAPHS["bipartite"]
    bias = torch.full((graph.num_edges, 1), torch.finfo(torch.float64).min, dtype=torch.float64)
    call = attention_on(graph, bias=bias)
    assert_matches_reference(call, inputs_for(graph), torch.float64, "dense")


@on_the_cpu
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", ["query", "key", "value", "upstream"])
@pytest.mark.parametrize("graph", [PACKED, listed(40, 40, 200), STRIPS["window"]], ids=repr)
@pytest.mark.parametrize("each_form", ["at once", "by rectangles"], indirect=True)
def test_nan_and_infinity_do_not_cross_a_missing_edge(graph, name, poison, each_form):
    x = inputs_for(graph)
    x["query"], x["upstream"] = x["query"].abs(), x["query"].cos()  # so a score can be −inf for all
    x[name][1, 1, 2] = poison
    upstream = x.pop("upstream")

    def results(backend):
        leaves = [tensor.clone().requires_grad_() for tensor in x.values()]
        with ew.backend(backend):
            out = ew.attention(*leaves, graph)
        return out, *torch.autograd.grad(out, leaves, upstream)

    assert_close(results("dense"), results("numba"), equal_nan=True)


def test_strided_inputs_and_one_gradient():
    graph = STRIPS["window"]
    key = drawn(torch.randn, 5, 3, 194, dtype=torch.float64).permute(2, 1, 0)

    def call(fused):
        query, value = fused[1:, 1:].view(194, 2, 3, 5).unbind(1)
        return ew.attention(query, key, value, graph).sum(2)

    assert_matches_reference(call, {"fused": drawn(torch.randn, 195, 31)}, torch.float64, "dense")


@pytest.mark.parametrize("strides", [(7, 1, 1), (1, 1, 1), (5, 200, 1), (0, 5, 1), (5, 0, 1)])
@pytest.mark.parametrize("graph", [complete(19), listed(19, 19, 200)], ids=repr)
def test_overlapping_and_transposed_rows_give_a_contiguous_result(graph, strides, each_form):
    def call(signal):
        x = signal.as_strided((19, 3, 5), strides)
        out = ew.attention(x, x, x, graph)
        assert out.is_contiguous()
        return out

    assert_matches_reference(call, {"signal": drawn(torch.randn, 600)}, torch.float64, "dense")


@on_the_cpu
@pytest.mark.parametrize("backend", ["dense", "numba"])
@pytest.mark.parametrize("name", ["key", "bias"])
def test_negated_views(name, backend):
    x = inputs_for(PACKED) | {"bias": drawn(torch.randn, PACKED.num_edges, 3).double()}
    with ew.backend(backend):
        found = attention_on(PACKED)(**x | {name: torch._neg_view(-x[name])})
        assert_close(found, attention_on(PACKED)(**x))


def test_a_bias_changed_before_second_derivatives_is_refused(each_form):
    graph = GRAPHS["complete"]
    x = inputs_for(graph)["query"].requires_grad_()
    bias = x.new_ones(graph.num_edges, 1)
    with ew.backend("dense"):
        out = ew.attention(x, x, x, graph, bias=bias)
    bias[0] = 5
    with pytest.raises(RuntimeError, match="bias was changed in place"):
        torch.autograd.grad(out.sum(), x, create_graph=True)


@on_the_cpu
def test_a_tracer_records_no_mask_that_it_cannot_see_filled():
    graph, (x, other) = listed(19, 19, 200), drawn(torch.randn, 2, 19, 3, 5)
    with ew.backend("dense"):
        traced = make_fx(lambda x: ew.attention(x, x, x, graph))(x)
        assert_close(traced(other), ew.attention(other, other, other, graph))


@pytest.mark.parametrize("name", ["loops, repeats and isolated nodes", "complete"])
def test_second_derivatives(name, each_form):
    graph = GRAPHS[name]
    leaves = [x.requires_grad_(role != "key") for role, x in inputs_for(graph).items()]
    with ew.backend("dense"):
        assert torch.autograd.gradgradcheck(
            lambda *x: ew.attention(*x, graph), leaves, fast_mode=True
        )


@on_the_cpu
def test_compiled_code_chooses_for_graphs_of_changing_size():
    torch.compiler.reset()
    compiled = torch.compile(ew.attention, fullgraph=True, backend="aot_eager")
    for size in range(200, 320, 10):  # more than the compiler's limit on recompilations
        x, graph = drawn(torch.randn, size, 2, 64), complete(size, causal=True)
        assert_close(compiled(x, x, x, graph), ew.attention(x, x, x, graph))


def test_listed_edges_compile():
    call, inputs = attention_on(PACKED.to(DEVICE)), inputs_for(PACKED)
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    assert_close(*(with_gradients(f, inputs, torch.float64, "dense") for f in (compiled, call)))


@pytest.fixture
def even_prices(monkeypatch):
    monkeypatch.setattr(costs, "PRICES", costs.prices_on("even"))
    monkeypatch.setattr(dispatch, "_remembered_verdict", costs.dense_is_faster)


@on_the_cpu
@pytest.mark.usefixtures("even_prices")
def test_one_mask_serves_inference_then_training_and_checkpoints(monkeypatch):
    built, build = [], masks._by_kernel
    monkeypatch.setattr(masks, "_by_kernel", lambda *given: built.append(1) or build(*given))
    graph = listed(150, 150, 40_000)
    x = drawn(torch.randn, 150, 2, 64).requires_grad_()
    with torch.inference_mode():
        first = ew.attention(x, x, x, graph)
    out = checkpoint(ew.attention, x, x, x, graph, use_reentrant=False)
    out.sum().backward()
    assert torch.equal(out, first)
    assert built == [1]


@pytest.mark.parametrize("name", ["complete", "bipartite", "packed"])
def test_backward_lets_go_of_the_inputs(name):
    graph = GRAPHS[name]
    rows = [x.requires_grad_() * 2 for x in inputs_for(graph).values()]
    alive = [weakref.ref(x) for x in rows]
    with ew.backend("dense"):
        loss = ew.attention(*rows, graph).sum()
    del rows
    loss.backward()
    assert [ref() for ref in alive] == [None] * 3


def test_second_derivatives_through_a_checkpoint():
    graph = GRAPHS["complete"]

    def penalty(x):
        out = checkpoint(ew.attention, x, x, x, graph, use_reentrant=False)
        return torch.autograd.grad(out.square().sum(), x, create_graph=True)[0]

    x = inputs_for(graph)["query"].requires_grad_()

    def result(backend):
        with ew.backend(backend):
            return torch.autograd.grad(penalty(x).square().sum(), x)

    assert_close(result("dense"), result("reference"))


def test_a_mask_out_of_all_proportion_is_refused():
    x = torch.zeros(20_000, 1, 1)
    with ew.backend("dense"), pytest.raises(ValueError, match="at most 268,435,456 cells"):
        ew.attention(x, x, x, listed(20_000, 20_000, 5))


@on_the_cpu
@pytest.mark.usefixtures("even_prices")
def test_the_choice_follows_density_and_evenness():
    assert chosen(listed(400, 400, 150_000)) == "dense"
    assert chosen(listed(400, 400, 150_000), bias=torch.zeros(150_000, 1)) == "dense"
    assert chosen(listed(400, 400, 8_000)) == "numba"
    assert chosen(complete(3000, window=200)) == "dense"
    assert chosen(complete(3000, window=2)) == "numba"
    assert chosen(complete(list(range(5, 30))), 4, 16) == "numba"
    assert chosen(COMPLETE["cross"]) == "numba"


@pytest.mark.usefixtures("even_prices")
def test_the_general_form_is_never_chosen_where_nan_could_cross(monkeypatch):
    monkeypatch.setattr(cpu, "serves", lambda x: False)
    assert chosen(listed(400, 400, 150_000)) != "dense"
    assert chosen(complete(400), bias=torch.zeros(160_000, 1)) != "dense"
    assert chosen(complete(400)) == "dense"


@pytest.mark.parametrize("sizes", [[5, 5], [5, 6]])
def test_a_nan_query_among_few_sources_shows(sizes, each_form):
    graph = complete(sizes)
    x = {name: x.float() for name, x in inputs_for(graph).items()}
    x["query"][0, 1, 2] = math.nan
    with ew.backend("dense"):
        broken = attention_on(graph)(**x).isnan().any(-1)
    assert broken[0, 1] and not broken[5:].any()


def test_autocast_keeps_the_mask_and_returns_its_own_type():
    graph = GRAPHS["hub"]
    x = {name: x.float().requires_grad_() for name, x in inputs_for(graph).items()}
    with torch.autocast(DEVICE, torch.bfloat16), ew.backend("dense"):
        out = attention_on(graph)(**x)
    out.sum().backward()
    assert_close(out, attention_on(graph)(**x).bfloat16(), rtol=0.03, atol=0.03)
    assert x["value"].grad.dtype == torch.float32
