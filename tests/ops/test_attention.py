"""Every backend's attention, against the float64 reference and against the definition."""

import math

import pytest
import torch
from cases import (
    BACKENDS,
    COMPLETE,
    GRAPHS,
    KERNELS,
    any_graph,
    assert_matches_reference,
    attention_inputs,
    attention_on,
    complete,
    complete_options,
    edges,
    listed_graph,
    seeds,
    some_of,
    with_gradients,
)
from torch.testing import assert_close

import edgewise as ew

EXTRAS = ("bias", "edge_key", "edge_value")
ALL_TYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("backend", BACKENDS)
def test_hand_computed_scores(backend):
    graph = edges([[1, 0], [0, 0]], (2, 1))
    query, key, value = (torch.tensor(x).view(-1, 1, 1) for x in ([2.0], [0.0, -3.0], [1.0, 5.0]))
    with ew.backend(backend):
        by_dot = ew.attention(query, key, value, graph, score=ew.Dot(-math.log(3) / 6))
        by_sum = ew.attention_weights(query, key, graph, score=ew.Additive(torch.ones(1, 1), 0.5))
    assert_close(by_dot.item(), 1 / 4 * 1 + 3 / 4 * 5, rtol=1e-6, atol=0)
    assert_close(by_sum[:, 0], torch.tensor([-0.5, 2.0]).softmax(0))


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("dtype", ALL_TYPES[:2], ids=str)
@pytest.mark.parametrize("extras", [(), EXTRAS, ("weight",), ("weight", *EXTRAS)], ids="+".join)
@pytest.mark.parametrize("name", GRAPHS)
def test_awkward_graphs(name, extras, dtype, backend):
    graph = GRAPHS[name]
    assert_matches_reference(attention_on(graph), attention_inputs(graph, extras), dtype, backend)


@pytest.mark.parametrize("backend", KERNELS)
@seeds
def test_any_graph_and_options(backend, seed):
    graph, dropout = any_graph(seed), [0, 0.4, 0, 0.4, 1][seed % 5]
    inputs = attention_inputs(graph, some_of(seed, "weight", *EXTRAS))
    assert_matches_reference(attention_on(graph, dropout=dropout), inputs, torch.float64, backend)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize(
    ("heads", "key_width", "value_width", "score"),
    [(4, 16, 16, ()), (16, 1, 8, ("weight",)), (11, 24, 1, ()), (2, 301, 173, ("weight",))],
)
def test_head_counts_and_widths(heads, key_width, value_width, score, backend):
    graph = GRAPHS["bipartite"]
    inputs = attention_inputs(graph, EXTRAS + score, heads, key_width, value_width)
    assert_matches_reference(attention_on(graph, dropout=0.2), inputs, torch.float32, backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", ALL_TYPES[2:], ids=str)
def test_half_types_accumulate_in_float32(dtype, backend):
    graph = GRAPHS["hub"]
    assert_matches_reference(attention_on(graph), attention_inputs(graph, EXTRAS), dtype, backend)
    ones = torch.ones(701, 3, 7, dtype=dtype)
    with ew.backend(backend):
        assert_close(ew.attention(ones[..., :5], ones[..., :5], ones, graph), ones)


@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
@pytest.mark.parametrize("name", COMPLETE)
def test_dense(name, dtype):
    graph = COMPLETE[name]
    inputs = attention_inputs(graph, value_width=5)
    assert_matches_reference(attention_on(graph, score=ew.Dot(0.3)), inputs, dtype, "dense")


@seeds
def test_dense_on_any_complete_graph(seed):
    graph = complete(**complete_options(seed))
    inputs = attention_inputs(graph, value_width=5)
    assert_matches_reference(attention_on(graph), inputs, torch.float64, "dense")


@pytest.mark.parametrize("backend", KERNELS)
@seeds
def test_weights(backend, seed):
    graph = any_graph(seed)
    inputs = attention_inputs(graph, some_of(seed, "weight", "bias", "edge_key"))
    value = inputs.pop("value")
    weights_of = attention_on(graph, ew.attention_weights)
    assert_matches_reference(weights_of, inputs, torch.float64, backend)
    messages = weights_of(**inputs)[..., None] * value[graph.edge_index[0]]
    assert_close(ew.reduce_edges(messages, graph), attention_on(graph)(value=value, **inputs))


@pytest.mark.parametrize("backend", BACKENDS)
@seeds
def test_relabelling_nodes_and_edges_permutes_the_result(backend, seed):
    graph = listed_graph(seed)
    x = attention_inputs(graph, ["bias"])
    counts = graph.num_sources, graph.num_targets
    torch.manual_seed(0)
    sources, targets, order = map(torch.randperm, (*counts, graph.num_edges))
    source, target = graph.edge_index[:, order]
    ends = torch.stack([sources.argsort()[source], targets.argsort()[target]])
    moved = x["query"][targets], x["key"][sources], x["value"][sources]
    with ew.backend(backend):
        found = ew.attention(*moved, ew.Graph.from_edges(ends, counts), bias=x["bias"][order])
        assert_close(found, attention_on(graph)(**x)[targets])


@pytest.mark.parametrize("backend", KERNELS)
def test_one_bias_for_all_heads_and_strided_inputs(backend):
    graph = GRAPHS["complete"]

    def call(fused, turned, bias):
        query, key = fused[:, :30].view(11, 2, 3, 5).unbind(1)
        return ew.attention(query, key, turned.permute(2, 1, 0), graph, bias=bias[::2])

    torch.manual_seed(0)
    inputs = {
        "fused": torch.randn(11, 31),
        "turned": torch.randn(7, 3, 11),
        "bias": torch.randn(242, 1),
    }
    assert_matches_reference(call, inputs, torch.float64, backend)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("wanted", ["query", "key", "value", "weight", *EXTRAS])
def test_one_gradient_at_a_time(wanted, backend):
    graph = GRAPHS["bipartite"]
    inputs = attention_inputs(graph, ("weight", *EXTRAS))
    varied = {wanted: inputs.pop(wanted)}
    call = attention_on(graph)
    assert_matches_reference(lambda **x: call(**x, **inputs), varied, torch.float64, backend)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("offset", [0, 1e4, -1e4])
def test_extreme_scores(offset, backend):
    graph = GRAPHS["hub"]
    inputs = attention_inputs(graph, ["bias"])
    inputs["bias"] = inputs["bias"].sort(0).values * 300 + offset
    assert_matches_reference(attention_on(graph), inputs, torch.float32, backend)


@pytest.mark.parametrize("backend", [*BACKENDS, "dense"])
@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
@pytest.mark.parametrize("score_offset", [-15, 0, 15, 40])
@pytest.mark.parametrize("magnitude", ["largest", "smallest"])
@pytest.mark.parametrize("sizes", [[9], [150, 3]], ids=str)
def test_values_at_the_limits_of_their_dtype(sizes, magnitude, score_offset, dtype, backend):
    """Attention is linear in the values, so scaling them by a power of two scales the result."""
    graph, limits = complete(sizes), torch.finfo(dtype)
    inputs = attention_inputs(graph, value_width=5)
    inputs["query"] /= 8
    inputs["query"][..., 0], inputs["key"][..., 0] = score_offset / 4, 4
    inputs["value"] = 1.5 + 0.45 * inputs["value"].tanh()
    largest_power = 2.0 ** (math.frexp(limits.max)[1] - 1)
    factor = largest_power if magnitude == "largest" else 1024 * limits.tiny
    # This keeps the products of values and upstream gradients finite, and not subnormal.
    upstream = 1 / 32 if magnitude == "largest" else 1024

    def rescale(x, value_scale, gradient_scale):
        return x.detach() * value_scale + (x - x.detach()) * gradient_scale

    def attend(query, key, value):
        gradient_scale = 1 / (32 * upstream)
        query, key = (rescale(x, 1, gradient_scale / factor) for x in (query, key))
        value = rescale(value, factor, gradient_scale)
        out = ew.attention(query, key, value, graph, score=ew.Dot(1.0))
        return rescale(out, 1 / factor, upstream)

    assert_matches_reference(attend, inputs, dtype, backend)


@pytest.mark.parametrize("backend", KERNELS)
def test_gradients_stay_finite_with_large_keys_and_a_small_scale(backend):
    graph = GRAPHS["bipartite"]
    inputs = attention_inputs(graph)
    for name, magnitude in {"query": 1e10, "key": 1e10, "value": 1e33}.items():
        inputs[name] *= magnitude
    assert_matches_reference(
        attention_on(graph, score=ew.Dot(1e-20)), inputs, torch.float32, backend
    )


@pytest.mark.parametrize("backend", KERNELS)
def test_the_lowest_finite_bias_keeps_its_edge(backend):
    graph = GRAPHS["bipartite"]
    inputs = attention_inputs(graph, ["bias"])
    inputs["bias"][:] = torch.finfo(torch.float64).min
    assert_matches_reference(attention_on(graph), inputs, torch.float64, backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("score", [(), ("weight",)])
def test_a_removed_edge_is_as_good_as_absent(score, backend):
    pairs = [[0, 0], [1, 0], [2, 1], [2, 0], [1, 1], [3, 2]]
    full, kept = edges(pairs, 4), edges(pairs[:2], 4)
    inputs = attention_inputs(full, EXTRAS + score)
    inputs["bias"][2:, 1] = -math.inf
    for name in ("key", "value", "edge_key", "edge_value"):
        inputs[name][2:, 1] = math.nan
    inputs["query"][1:, 1] = math.nan
    found = with_gradients(attention_on(full), inputs, torch.float64, backend)
    short = {name: x[:2] if name in EXTRAS else x for name, x in inputs.items()}
    for name, expected in with_gradients(attention_on(kept), short, torch.float64, backend).items():
        if name == "weight":
            assert_close(found[name][1], expected[1])
        else:
            assert_close(found[name][:2, 1], expected[:2, 1])
            assert not found[name][2:, 1].any()
    assert not found["out"][1, 1].any()


@pytest.mark.parametrize("backend", [*BACKENDS, "dense"])
@pytest.mark.parametrize("size", [1, 5, 17, 40])
@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_nan_reaches_its_dependants_and_stays_in_its_item(name, size, backend):
    graph = complete([size, size], causal=True)
    inputs = {name: x.float() for name, x in attention_inputs(graph, value_width=5).items()}
    inputs[name][0, 1, 2] = math.nan
    with ew.backend(backend):
        broken = attention_on(graph)(**inputs).isnan().any(-1)
    assert broken[: 1 if name == "query" else size, 1].all()
    assert not broken[size:].any()
    if backend != "dense":
        assert broken.sum() == (1 if name == "query" else size)


@pytest.mark.parametrize("backend", BACKENDS)
def test_dropout_is_seeded_unbiased_and_independent(backend):
    count = 10_000
    graph = complete([1] * count)
    ones = torch.ones(count, 3, 7)

    def kept(seed):
        torch.manual_seed(seed)
        with ew.backend(backend):
            return ew.attention(ones[..., :5], ones[..., :5], ones, graph, dropout=0.25)[..., 0]

    first = kept(0)
    assert torch.equal(first, kept(0))
    assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    assert abs(first.mean() - 1) < 0.015
    columns = torch.cat([first, first.roll(1, 0), kept(1)], dim=1)
    assert (columns.T.corrcoef() - torch.eye(9)).abs().max() < 0.04


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("score", [(), ("weight",)])
def test_first_and_second_derivatives_numerically(score, backend):
    graph = GRAPHS["loops, repeats and isolated nodes"]
    inputs = attention_inputs(graph, EXTRAS + score)

    def call(*tensors):
        torch.manual_seed(0)
        with ew.backend(backend):
            return attention_on(graph, dropout=0.3)(**dict(zip(inputs, tensors, strict=True)))

    leaves = [x.requires_grad_() for x in inputs.values()]
    assert torch.autograd.gradcheck(call, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True)


@pytest.mark.parametrize("backend", [*KERNELS, "dense"])
def test_second_derivatives_with_one_tensor_in_every_role(backend):
    graph = GRAPHS["causal"]

    def penalty(x):
        (grad,) = torch.autograd.grad(
            ew.attention(x, x, x, graph).square().sum(), x, create_graph=True
        )
        return grad * x

    inputs = {"x": attention_inputs(graph)["query"]}
    assert_matches_reference(penalty, inputs, torch.float64, backend)


@pytest.mark.parametrize("backend", KERNELS)
def test_saved_tensors_may_come_back_with_other_strides(backend):
    graph = GRAPHS["bipartite"]
    x = attention_inputs(graph)
    hooks = lambda t: t.detach().transpose(0, -1).contiguous(), lambda t: t.transpose(0, -1)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        found = with_gradients(attention_on(graph), x, torch.float64, backend)
    assert_close(found, with_gradients(attention_on(graph), x, torch.float64, "reference"))
