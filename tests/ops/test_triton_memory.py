"""The relational memory's Triton kernels against its plain step, and under PyTorch's transforms."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cases import DEVICE, assert_matches_reference, drawn
from memories import FEATURES, randomised
from torch.testing import assert_close

import edgewise as ew
from edgewise.ops import memory as memory_ops

pytest.importorskip("triton")
from edgewise.ops.triton import memory as kernels

SMALLEST_SHARED_MEMORY_BYTES = 99 * 1024
"""A program's limit on sm_86 and sm_89."""


def build_core(slots=2, head_size=3, heads=2, **options):
    """Most tests share the default sizes, so that a GPU compiles few kernels."""
    torch.manual_seed(0)
    with torch.device("cpu"):
        core = randomised(ew.nn.RelationalMemory(FEATURES, slots, head_size, heads, **options))
    return core.float().to(DEVICE)


def draw_inputs(core, batch=1, steps=2):
    x = drawn(torch.randn, batch, steps, core.input_rows, FEATURES)
    memory = drawn(torch.randn, core.width, core.mem_slots, batch, seed=1).permute(2, 1, 0)
    return x, memory


def compute_gradients(core, x, memory, backend="triton", call=None, **arguments):
    """Return the outputs, and the gradients of x, the memory and every parameter."""
    x, memory = x.clone().requires_grad_(), memory.clone().requires_grad_()
    with ew.backend(backend):
        outputs = (core if call is None else call)(x, memory, **arguments)[0]
    upstream = torch.arange(outputs.numel()).cos().view(outputs.shape).to(outputs.dtype)
    parameters = [parameter for parameter in core.parameters() if parameter.requires_grad]
    return outputs, *torch.autograd.grad(outputs, [x, memory, *parameters], upstream)


def assert_close_in_norm(actual, expected, tolerance=1e-4):
    for result, reference in zip(actual, expected, strict=True):
        assert result.shape == reference.shape
        assert (result - reference).norm() <= tolerance * reference.norm()


@pytest.fixture
def launches(monkeypatch):
    """The names of the directions whose kernels were launched, in order."""
    names = []

    class RecordingKernel:
        def __init__(self, name):
            self.name, self.kernel = name, getattr(kernels, f"unroll_{name}")

        def __getitem__(self, grid):
            names.append(self.name)
            return self.kernel[grid]

    for name in ("forward", "backward"):
        monkeypatch.setattr(kernels, f"unroll_{name}", RecordingKernel(name))
    return names


CONFIGURATIONS = {
    "powers of two": {"slots": 4, "head_size": 16, "heads": 4},
    "odd sizes and several weight tiles": {
        "slots": 5,
        "head_size": 23,
        "heads": 3,
        "key_size": 7,
        "input_rows": 2,
        "attention_mlp_layers": 3,
        "input_bias": -0.3,
        "forget_bias": 0.7,
    },
    "two blocks with a gate per slot": {"num_blocks": 2, "gate_style": "memory", "key_size": 5},
    "patent without gates": {
        "heads": 3,
        "input_rows": 2,
        "num_blocks": 2,
        "attention_mlp_layers": 1,
        "gate_style": None,
        "variant": "patent",
    },
    "more slots than columns": {"slots": 17, "head_size": 5, "heads": 1},
    "widest": {"slots": 1, "head_size": 32, "heads": 8},
}


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_outputs_and_gradients_match_the_float64_plain_step(name, launches):
    core = build_core(**CONFIGURATIONS[name])
    # The interpreter's time grows with batch · steps, and with the number of tiles.
    is_small = core.width < 8 and core.mem_slots < 8
    batch, steps = (7, 5) if DEVICE != "cpu" else (2 if is_small else 1, 2)
    x, memory = draw_inputs(core, batch, steps)
    reset = torch.zeros(steps, batch, dtype=torch.bool).T
    reset[1::2, 1] = True

    def call(x, memory, **parameters):
        return torch.func.functional_call(core, parameters, (x, memory), {"reset": reset})[0]

    inputs = {"x": x, "memory": memory, **core.state_dict()}
    assert_matches_reference(call, inputs, torch.float32, "triton")
    assert launches == ["forward", "backward"]


def test_training_inference_and_repeated_calls_are_bitwise_equal():
    core = build_core()
    x, memory = draw_inputs(core, *((1, 2) if DEVICE == "cpu" else (1000, 50)))
    expected = compute_gradients(core, x, memory)
    assert_close(compute_gradients(core, x, memory), expected, rtol=0, atol=0)
    with ew.backend("triton"), torch.inference_mode():
        assert torch.equal(core(x, memory)[0], expected[0])


def test_nan_stays_in_its_sequence_until_a_reset():
    core = build_core()
    x, memory = draw_inputs(core, 2, 4)
    x[1, 1, 0, 0] = torch.nan
    with ew.backend("triton"):
        outputs, _ = core(x, memory, reset=(torch.arange(4) == 3).expand(2, 4))
    expected = torch.zeros_like(outputs, dtype=torch.bool)
    expected[1, 1:3] = True
    assert torch.equal(outputs.isnan(), expected)


def test_large_inputs_saturate():
    core = build_core()
    x, memory = (1e6 * part for part in draw_inputs(core))
    actual = compute_gradients(core, x, memory)
    assert_close(actual[0], compute_gradients(core, x, memory, "reference")[0])
    assert all(gradient.isfinite().all() for gradient in actual)


def test_frozen_parameters_leave_the_input_gradient_unchanged():
    core = build_core()
    x, memory = draw_inputs(core)
    expected = compute_gradients(core, x, memory, "reference")[1]
    core.requires_grad_(False)
    assert_close_in_norm([compute_gradients(core, x, memory)[1]], [expected])


def test_second_derivatives_match_the_plain_step():
    core, results = build_core(), []
    x, memory = draw_inputs(core)
    for backend in ("triton", "reference"):
        with ew.backend(backend):
            loss = core(x.requires_grad_(), memory)[0].square().sum()
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        results.append(torch.autograd.grad(gradient.square().sum(), [x, core.mlp[0].weight]))
    assert_close_in_norm(*results)


def test_per_sample_gradients_match_the_plain_step(launches):
    core, results = build_core(), []
    x = draw_inputs(core, 2, 1)[0].unsqueeze(1)

    def compute_loss(parameters, x):
        return torch.func.functional_call(core, parameters, x)[1].square().sum()

    for backend in ("triton", "reference"):
        with ew.backend(backend):
            per_sample = torch.vmap(torch.func.grad(compute_loss), in_dims=(None, 0))
            results.append(per_sample(core.state_dict(), x).values())
    assert_close_in_norm(*results)
    assert launches == ["forward"] * 2 + ["backward"] * 2


@pytest.mark.parametrize("checkpoint_steps", [None, 2])
def test_compiles_without_graph_breaks(checkpoint_steps, launches):
    core = build_core(checkpoint_steps=checkpoint_steps)
    compiled = torch.compile(core, fullgraph=True, backend="aot_eager")
    for batch, steps in [(1, 3)] if checkpoint_steps else [(1, 1), (2, 1)]:
        arguments = core, *draw_inputs(core, batch, steps)
        expected = compute_gradients(*arguments, "reference")
        launches.clear()
        assert_close_in_norm(compute_gradients(*arguments, call=compiled), expected)
        assert launches.count("backward") == (2 if checkpoint_steps else 1)
    torch.compiler.reset()


def test_checkpointing_matches_the_plain_step(launches):
    core = build_core(checkpoint_steps=2)
    arguments = core, *draw_inputs(core, 1, 3)
    assert_close_in_norm(compute_gradients(*arguments), compute_gradients(*arguments, "reference"))
    assert launches.count("backward") == 2


def test_half_precision_and_autocast_compute_in_float32(launches):
    half = build_core().bfloat16()
    core, (x, memory) = copy.deepcopy(half).float(), (x.bfloat16() for x in draw_inputs(half))
    expected = compute_gradients(core, x.float(), memory.float(), "reference")
    with torch.autocast(DEVICE, torch.bfloat16):
        mixed = compute_gradients(core, x.float(), memory.float())
    for actual, dtype in (mixed, torch.float32), (compute_gradients(half, x, memory), x.dtype):
        assert {part.dtype for part in actual} == {dtype}
        assert_close_in_norm(actual, expected, tolerance=8 * torch.finfo(torch.bfloat16).eps)
    assert launches == ["forward", "backward"] * 2


@pytest.mark.parametrize(
    ("options", "dtype", "batch"),
    [
        ({}, torch.float64, 1),
        ({}, torch.float32, 0),
        ({"slots": 32}, torch.float32, 1),
        ({"key_size": 129}, torch.float32, 1),
        ({"slots": 16, "head_size": 65}, torch.float32, 1),
    ],
)
def test_unsupported_calls_take_the_plain_step(options, dtype, batch, launches):
    core = build_core(**options).to(dtype)
    x, memory = (part.to(dtype) for part in draw_inputs(core, batch, 1))
    with ew.backend("triton"):
        actual = core(x, memory)
    with ew.backend("reference"):
        assert_close_in_norm(actual, core(x, memory))
    assert launches == []


def test_the_default_backend_uses_the_kernel_up_to_a_batch_size(launches, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr("edgewise.ops.dispatch.kernels_for", lambda x: "triton")
        monkeypatch.setattr("edgewise.ops.dispatch.allows_cpu_kernels", lambda: False)
    monkeypatch.setattr(memory_ops, "MAX_GPU_STEP_WORK", 2 * 8**2)
    core = build_core()
    for batch in (2, 3):
        core(*draw_inputs(core, batch, 1))
        assert launches == ["forward"]


def test_a_replaced_layer_of_another_size_is_refused():
    core = build_core()
    core.mlp[0].weight = torch.nn.Parameter(torch.zeros(6, 4))
    with ew.backend("triton"), pytest.raises(ValueError, match=r"torch.float32 \[6, 6\]"):
        core(*draw_inputs(core))


if DEVICE == "cpu":

    def test_kernels_compile_once_without_spills_or_atomics():
        environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
        command = [sys.executable, Path(__file__).with_name("compile_triton_memory.py"), "80", "90"]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        binaries = [json.loads(line) for line in process.stdout.splitlines()]
        assert [(binary["architecture"], binary["kernel"]) for binary in binaries] == [
            (architecture, kernel)
            for architecture in (80, 90)
            for kernel in ("unroll_forward", "unroll_backward")
        ]
        for binary in binaries:
            assert binary["stack_bytes"] == 0 and not binary["has_atomics"]
            assert binary["shared_bytes"] <= SMALLEST_SHARED_MEMORY_BYTES

else:

    def test_a_training_step_can_be_captured_in_a_cuda_graph():
        torch.use_deterministic_algorithms(False)
        core, graph, stream = build_core(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        x, memory = draw_inputs(core, 5, 7)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            expected = [part.detach() for part in compute_gradients(core, -x, memory)]
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            actual = compute_gradients(core, x, memory)
        x.neg_()
        graph.replay()
        assert_close(actual, expected)
