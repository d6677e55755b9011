"""`is_grads_batched=True` and `vectorize=True`, on every operator with a custom backward."""

from functools import partial

import pytest
import torch
from cases import COMPLETE, GRAPHS, KERNELS, attention_inputs, attention_on, drawn
from memories import FEATURES, SLOTS, WIDTH, make_core
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import edgewise as ew
from edgewise.ops import aggregate_rectified, feature_dropout, linear
from edgewise.ops.dispatch import with_this_backend

GRAPH = GRAPHS["bipartite"]
NODE_ROWS, EDGE_ROWS = (GRAPH.num_sources, 7), (GRAPH.num_edges, 7)


def draw_inputs(**shapes):
    return {
        name: drawn(torch.randn, shape, dtype=torch.float64, seed=seed)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def compute_derivatives(function, inputs, backend, batched):
    """Return gradients for three upstream gradients, without and with a graph, and the latter's."""
    leaves = {name: x.clone().requires_grad_() for name, x in inputs.items()}
    torch.manual_seed(1)
    with ew.backend(backend):
        out = function(**leaves)
    upstream = drawn(torch.randn, (3, *out.shape), dtype=out.dtype).requires_grad_()

    def compute_gradients(**options):
        differentiate = partial(torch.autograd.grad, out, [*leaves.values()], **options)
        if batched:
            return differentiate(upstream, is_grads_batched=True)
        return tuple(map(torch.stack, zip(*map(differentiate, upstream), strict=True)))

    first = compute_gradients(retain_graph=True), compute_gradients(create_graph=True)
    penalty = sum(gradient.square().sum() for gradient in first[1])
    return *first, torch.autograd.grad(
        penalty, [upstream, *leaves.values()], materialize_grads=True
    )


def assert_batched_gradients_match(function, inputs, backend):
    expected = compute_derivatives(function, inputs, "reference", batched=False)
    assert_close(compute_derivatives(function, inputs, backend, batched=True), expected)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("extras", [(), ("weight", "bias", "edge_key", "edge_value")], ids="+".join)
def test_attention(extras, backend):
    inputs = attention_inputs(GRAPH, extras)
    assert_batched_gradients_match(attention_on(GRAPH, dropout=0.3), inputs, backend)


@pytest.mark.parametrize("backend", KERNELS)
def test_attention_weights_and_softmax(backend):
    inputs = attention_inputs(GRAPH, ["bias"])
    del inputs["value"]
    assert_batched_gradients_match(attention_on(GRAPH, ew.attention_weights), inputs, backend)
    scores = {"scores": inputs["bias"]}
    assert_batched_gradients_match(partial(ew.softmax, graph=GRAPH), scores, backend)


@pytest.mark.parametrize("name", [*list(COMPLETE)[:-1], "bipartite"])
def test_dense_attention(name):
    inputs = attention_inputs(GRAPHS[name], value_width=5)
    assert_batched_gradients_match(attention_on(GRAPHS[name]), inputs, "dense")


@pytest.mark.parametrize("backend", [*KERNELS, "dense"])
@pytest.mark.parametrize("name", ["causal", "bipartite"])
def test_checkpointed_attention(name, backend):
    def attend(query, key, value):
        return ew.attention(query, key, value, GRAPHS[name])

    def call(**inputs):
        return checkpoint(with_this_backend(attend), *inputs.values(), use_reentrant=False)

    assert_batched_gradients_match(call, attention_inputs(GRAPHS[name], value_width=5), backend)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_aggregation(reduce, backend):
    calls = [
        (ew.aggregate, draw_inputs(x=NODE_ROWS)),
        (ew.aggregate, draw_inputs(x=NODE_ROWS, weight=(GRAPH.num_edges,))),
        (ew.reduce_edges, draw_inputs(messages=EDGE_ROWS)),
    ]
    if reduce in ("sum", "mean"):
        calls.append((aggregate_rectified, draw_inputs(x=NODE_ROWS, edge_features=EDGE_ROWS)))
    for operator, inputs in calls:
        assert_batched_gradients_match(
            partial(operator, graph=GRAPH, reduce=reduce), inputs, backend
        )


@pytest.mark.usefixtures("on_few_rows")
@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("unused_output", [False, True])
def test_linear_maps(unused_output, backend):
    def call(x, first, bias, second, addend):
        outputs = linear.linear_maps(x, (first, bias), (second, addend))
        return outputs[1] if unused_output else torch.cat(outputs, 1)

    inputs = draw_inputs(x=(13, 5), first=(7, 5), bias=(7,), second=(4, 5), addend=(13, 4))
    assert_batched_gradients_match(call, inputs, backend)


@pytest.mark.parametrize("backend", KERNELS)
def test_feature_dropout(backend, monkeypatch):
    monkeypatch.setattr(feature_dropout, "MIN_NUMBERS", 1)
    drop = partial(feature_dropout.drop, rate=0.3)
    assert_batched_gradients_match(drop, draw_inputs(x=NODE_ROWS), backend)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("variant", ["sonnet", "patent"])
def test_relational_memory(variant, backend):
    core = make_core(variant=variant, num_blocks=2)

    def call(x, memory, **parameters):
        return torch.func.functional_call(core, parameters, (x, memory))[0]

    inputs = draw_inputs(x=(2, 3, FEATURES), memory=(2, SLOTS, WIDTH)) | core.state_dict()
    assert_batched_gradients_match(call, inputs, backend)


@pytest.mark.parametrize("backend", [*KERNELS, "dense"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["complete", "causal", "window"])
def test_vectorised_jacobian_and_hessian(name, dtype, backend):
    graph = GRAPHS[name]
    x = attention_inputs(graph)["query"].to(dtype)

    def compute_matrices(x, backend):
        def attend(x):
            with ew.backend(backend):
                return ew.attention(x, x, x, graph)

        return (
            jacobian(attend, x, vectorize=True).double(),
            hessian(lambda x: attend(x).square().sum(), x, vectorize=True).double(),
        )

    pairs = zip(
        compute_matrices(x, backend), compute_matrices(x.double(), "reference"), strict=True
    )
    for actual, expected in pairs:
        roundings = 2000 if dtype == torch.float64 else 4
        tolerance = roundings * torch.finfo(dtype).eps * expected.abs().max().item()
        assert_close(actual, expected, rtol=0, atol=tolerance)
