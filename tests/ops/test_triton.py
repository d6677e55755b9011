"""What is particular to the Triton kernels. The common suite checks their results."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from cases import (
    DEVICE,
    assert_matches_reference,
    attention_inputs,
    attention_on,
    complete,
    listed,
    with_gradients,
)
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import edgewise as ew

pytest.importorskip("triton")
from edgewise.ops import schedule
from edgewise.ops.triton import launch

EVERYTHING = ("weight", "bias", "edge_key", "edge_value")
KERNEL_NAMES = [
    "attend",
    "backward_by_source",
    "backward_by_target",
    "distribute_gradient",
    "merge_attention",
    "merge_by_source",
    "merge_by_target",
    "merge_reductions",
    "reduce_messages",
    "write_weights",
]


def every_kernel(graph):
    def call(**x):
        weights = ew.attention_weights(x["query"], x["key"], graph)
        pooled = ew.aggregate(x["value"][:, 0], graph, reduce="max", weight=weights[:, 0])
        pooled = pooled + ew.reduce_edges(x["edge_value"][:, 0], graph, reduce="mean")
        return attention_on(graph, dropout=0.2)(**x) + pooled[:, None]

    return call


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU compiles them anyway")
@pytest.mark.parametrize("architecture", ["80", "90"])
def test_kernels_compile_without_atomics(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_triton.py")
    command = [sys.executable, "-W", "error::UserWarning", script, architecture]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.stdout.split() == KERNEL_NAMES, run.stderr


@pytest.mark.parametrize("split", [1, 3, 4])
@pytest.mark.parametrize("is_listed", [True, False])
def test_rows_may_be_split_anywhere(is_listed, split, monkeypatch):
    graph = listed(13, 7, 43) if is_listed else complete([9, 2], causal=True)
    monkeypatch.setattr(schedule, "MIN_SORTED_EDGES", 0)
    monkeypatch.setattr(schedule, "MIN_CHUNK_SIZE", split)
    inputs = attention_inputs(graph, EVERYTHING)
    inputs["bias"][::2] = -torch.inf
    assert_matches_reference(every_kernel(graph), inputs, torch.float64, "triton")


def test_the_tiles_of_a_gpu(monkeypatch):
    monkeypatch.setattr(launch, "INTERPRETED_ROWS", None)
    monkeypatch.setattr(schedule, "MIN_CHUNK_SIZE", 8)
    graph = listed(13, 7, 43)
    inputs = attention_inputs(graph, EVERYTHING, heads=3, key_width=33)
    assert_matches_reference(every_kernel(graph), inputs, torch.float32, "triton")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("edge_count", "expected"),
    [
        (40, "attend backward_by_target backward_by_source"),
        (
            4000,
            "attend merge_attention backward_by_target merge_by_target backward_by_source "
            "merge_by_source",
        ),
    ],
)
def test_a_step_launches_only_these_kernels(edge_count, expected, dtype, monkeypatch):
    graph = listed(11, 11, edge_count)
    rows = [torch.ones(11, 3, 5, dtype=dtype, requires_grad=True) for _ in range(3)]
    upstream, calls = torch.ones(11, 3, 5, dtype=dtype), []
    monkeypatch.setattr(
        launch.LaunchPlan, "_launch", lambda _, kernel, *rest: calls.append(kernel.fn.__name__)
    )

    def record_computation(name):
        if not any(word in name for word in ("empty", "detach", "view", "resolve_neg", "edgewise")):
            calls.append(name)

    with ew.backend("triton"):
        ew.attention(*rows, graph)
        calls.clear()
        with OperatorObserver(record_computation):
            torch.autograd.grad(ew.attention(*rows, graph), rows, upstream)
    assert calls == expected.split()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_traced_code_matches_eager_code_on_a_new_graph_with_hubs(dtype, monkeypatch):
    monkeypatch.setattr(schedule, "MIN_CHUNK_SIZE", 6)
    inputs, results = attention_inputs(listed(13, 7, 43), EVERYTHING), []
    for wrap in lambda call: call, partial(torch.compile, fullgraph=True, backend="aot_eager"):
        call = wrap(every_kernel(listed(13, 7, 43)))
        results.append(with_gradients(call, inputs, dtype, "triton"))
    assert_close(*results, rtol=0, atol=0)


def test_half_precision_results_do_not_round_the_gradients():
    """With values of 100 ± 1, a result rounded to bfloat16 would swamp the scores' gradients."""
    graph = listed(13, 7, 43)
    inputs = attention_inputs(graph)
    value = (inputs.pop("value") + 100).bfloat16()
    assert_matches_reference(
        lambda **x: attention_on(graph)(value=value.to(x["key"].dtype), **x) - 100,
        inputs,
        torch.bfloat16,
        "triton",
    )


def test_autocast_does_not_round_through_the_type_of_the_values():
    graph = listed(13, 7, 43)
    x = {name: rows.half() for name, rows in attention_inputs(graph).items()}
    x["edge_value"] = torch.full((43, 3, 7), 1e5)  # beyond float16
    with ew.backend("triton"), torch.autocast(DEVICE, torch.bfloat16):
        out = attention_on(graph)(**x)
    assert_close(out, torch.full_like(out, 1e5))


def test_the_result_is_not_saved_for_backward():
    graph = listed(13, 7, 43)
    call = attention_on(graph)
    inputs = attention_inputs(graph)
    assert_matches_reference(lambda **x: call(**x).add_(1), inputs, torch.bfloat16, "triton")


def test_huge_dot_products_give_the_best_source_all_the_weight():
    """A fused multiply-add would leave a score's rounding error in its difference from the best."""
    graph = listed(13, 7, 43)
    inputs = attention_inputs(graph)
    inputs["query"] *= 1e12
    with ew.backend("triton"):
        actual = attention_on(graph)(**{name: x.float() for name, x in inputs.items()})
    with ew.backend("reference"):
        assert_close(actual, attention_on(graph)(**inputs).float())


class OperatorObserver(TorchDispatchMode):
    """Passes the name of each operator to `observe`, including those that our operators call."""

    def __init__(self, observe):
        super().__init__()
        self.observe = observe

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = str(function), kwargs or {}
        is_sized = kwargs.get("output_size") is not None
        self.observe("sized repeat" if is_sized else name)
        if name.startswith("edgewise.triton"):
            with self:
                return function.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        return function(*args, **kwargs)


def assert_does_not_synchronise(name):
    words = "_local_scalar_dense nonzero. masked_select unique bincount equal repeat_interleave"
    assert not any(word in name for word in words.split()), name


def training_step():
    """A step through graph layers and a relational memory's time loop, with fixed inputs."""
    torch.manual_seed(0)
    graph, x = ew.Graph.batch([listed(9, 9, 300), listed(4, 4, 7)]), torch.randn(13, 6)
    gat, gcn = ew.nn.GAT(6, 3, heads=2, dropout=0.1), ew.nn.GCN(6, 6)
    gps = ew.nn.GPS(6, ew.nn.GIN(torch.nn.Identity()), ew.nn.Attention(6, 2))
    memory, reset = ew.nn.RelationalMemory(3, 2, 3, 2), torch.eye(2, dtype=torch.bool)
    parameters = list(torch.nn.ModuleList([gat, gcn, gps, memory]).parameters())

    def step():
        with ew.backend("triton"):
            pooled = ew.nn.pool(gps(gcn(gat(x, graph), graph), graph), graph)
            out, _ = memory(pooled.view(2, 2, 3), reset=reset)
        return torch.autograd.grad(out.square().sum(), parameters)

    return step


def test_training_after_inference_never_waits_for_the_device():
    graph, x = listed(9, 9, 300), torch.ones(9, 2, 3, requires_grad=True)
    with ew.backend("triton"):
        with torch.no_grad():
            ew.attention(x, x, x, graph)
        with OperatorObserver(assert_does_not_synchronise):
            ew.attention(x, x, x, graph).sum().backward()
    assert_close(x.grad.sum(), torch.tensor(54.0))


def test_a_step_on_a_prepared_graph_never_waits_for_the_device():
    step = training_step()
    step()
    with OperatorObserver(assert_does_not_synchronise):
        gradients = step()
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.gpu
def test_a_step_can_be_captured_in_a_cuda_graph():
    torch.use_deterministic_algorithms(False)
    step, recording, side = training_step(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.manual_seed(1)
        expected = step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(recording):
        found = step()
    torch.manual_seed(1)
    recording.replay()
    assert_close(found, expected)


@pytest.mark.gpu
def test_is_chosen_for_cuda_compiles_and_repeats_bit_for_bit():
    graph = listed(300, 300, 200_000)
    call, inputs = attention_on(graph), attention_inputs(graph, EVERYTHING)
    expected = with_gradients(call, inputs, torch.float32, "triton")
    for again in call, torch.compile(call, fullgraph=True, backend="aot_eager"):
        assert_close(
            with_gradients(again, inputs, torch.float32, "triton"), expected, rtol=0, atol=0
        )
    assert torch.equal(
        call(**{name: x.float() for name, x in inputs.items()}).double(), expected["out"]
    )
