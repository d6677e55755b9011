"""The relational memory's kernels against its plain step, and under PyTorch's transforms."""

import copy

import pytest
import torch
from memories import (
    FEATURES,
    SLOTS,
    WIDTH,
    assert_same,
    make_core,
    randn,
    randomised,
    run_with_gradients,
)

import edgewise as ew
from edgewise.ops import library


def plainly(*arguments, **options):
    with ew.backend("reference"):
        return run_with_gradients(*arguments, **options)


@pytest.mark.parametrize("variant", ["sonnet", "patent"])
@pytest.mark.parametrize("gate_style", ["unit", "memory", None])
@pytest.mark.parametrize(
    ("batch", "steps", "slots", "rows", "blocks", "layers"),
    [(1, 1, 1, 1, 1, 1), (13, 7, 3, 2, 3, 3), (3, 2, 19, 5, 2, 2), (337, 2, 4, 1, 1, 2)],
)
def test_kernels_equal_the_plain_step(
    variant, gate_style, batch, steps, slots, rows, blocks, layers
):
    sizes = {"input_rows": rows, "num_blocks": blocks, "attention_mlp_layers": layers}
    sizes |= {"input_bias": -0.3, "forget_bias": 0.7}
    core = make_core(slots, variant=variant, gate_style=gate_style, **sizes)
    x, memory = randn(batch, steps, rows, FEATURES), randn(WIDTH, slots, batch).permute(2, 1, 0)
    reset = (torch.rand(steps, batch) < 0.2).T
    found = run_with_gradients(core, x, memory, reset=reset)
    assert_same(found, plainly(core, x, memory, reset=reset))
    with torch.inference_mode():
        assert torch.equal(core(x, memory, reset=reset)[0], found[0])


def test_wide_float32_layers_are_as_accurate_as_the_plain_step():
    torch.manual_seed(0)
    exact = randomised(ew.nn.RelationalMemory(FEATURES, 5, 53, 3, key_size=7)).float().double()
    x, memory = torch.randn(9, 3, FEATURES), torch.randn(9, 5, 159)
    core = copy.deepcopy(exact).float()
    runs = run_with_gradients(core, x, memory), plainly(core, x, memory)
    for found, plain, truth in zip(*runs, plainly(exact, x.double(), memory.double()), strict=True):
        assert (found - truth).norm() <= 4 * (plain - truth).norm()


def test_results_do_not_depend_on_the_thread_count():
    core, threads, runs = make_core(), torch.get_num_threads(), []
    tensors = [randn(200, SLOTS, WIDTH), randn(200, 5, 1, WIDTH), randn(200, 5, 2 * WIDTH), None]
    tensors += [None, *(parameter.detach() for parameter in core.step_parameters())]
    needed, form = [x is not None for x in tensors], list(core.form)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            out, tape = library.memory_forward["numba"](tensors, form, True)
            runs.append([out, *library.memory_backward["numba"](out, tape, tensors, needed, form)])
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_nan_stays_in_its_sequence_until_a_reset():
    core, x = make_core(), randn(3, 4, FEATURES)
    x[1, 1, 0] = torch.nan
    outputs, _ = core(x, reset=(torch.arange(4) == 3).expand(3, 4))
    expected = torch.zeros_like(outputs, dtype=torch.bool)
    expected[1, 1:3] = True
    assert torch.equal(outputs.isnan(), expected)


def test_large_numbers_saturate():
    core, x, memory = make_core(), 1e6 * randn(2, 3, FEATURES), 1e6 * randn(2, SLOTS, WIDTH)
    torch.testing.assert_close(run_with_gradients(core, x, memory), plainly(core, x, memory))


def test_first_and_second_derivatives_match_finite_differences():
    core = make_core(num_blocks=2)
    arguments = randn(1, 2, FEATURES).requires_grad_(), randn(1, SLOTS, WIDTH).requires_grad_()
    assert torch.autograd.gradcheck(core, arguments, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(core, arguments, fast_mode=True)


def test_backward_can_run_twice_and_with_frozen_layers():
    core = make_core()
    core.mlp.requires_grad_(False)
    loss = core(randn(2, 3, FEATURES))[0].square().sum()
    first, second = (torch.autograd.grad(loss, core.embed.weight, retain_graph=True) for _ in "12")
    assert torch.equal(*first, *second)


def test_per_sample_gradients():
    core, x = make_core(), randn(3, 1, 4, FEATURES)

    def loss(parameters, x):
        return torch.func.functional_call(core, parameters, x)[1].square().sum()

    parameters = dict(core.named_parameters())
    found = torch.vmap(torch.func.grad(loss), in_dims=(None, 0))(parameters, x)
    expected = torch.autograd.grad(loss(parameters, x[2]), list(parameters.values()))
    assert_same([gradients[2] for gradients in found.values()], expected)


@pytest.mark.parametrize("checkpoint_steps", [None, 3])
def test_compiles_without_graph_breaks(checkpoint_steps):
    core = make_core(checkpoint_steps=checkpoint_steps)
    compiled = torch.compile(core, fullgraph=True, backend="aot_eager")
    for batch, steps in [(2, 4), (3, 5)]:
        arguments = core, randn(batch, steps, FEATURES), randn(batch, SLOTS, WIDTH)
        options = {"reset": torch.rand(batch, steps) < 0.3, "lengths": torch.arange(batch) + 2}
        expected = run_with_gradients(*arguments, **options)
        assert_same(run_with_gradients(*arguments, compiled, **options), expected)
    torch.compiler.reset()


@pytest.mark.parametrize("variant", ["sonnet", "patent"])
def test_autocast_and_half_types_take_the_plain_step(variant):
    core, x = make_core(variant=variant, num_blocks=2), randn(2, 2, FEATURES)
    expected = core(x)[0].float()
    with torch.autocast("cpu", torch.bfloat16):
        outputs = core.float()(x.float())[0]
    outputs.sum().backward()
    torch.testing.assert_close(outputs, expected, rtol=0, atol=0.1)
    torch.testing.assert_close(
        core.bfloat16()(x.bfloat16())[0], expected.bfloat16(), rtol=0, atol=0.1
    )


def test_other_devices_take_the_plain_step():
    with torch.device("meta"):
        core, x = ew.nn.RelationalMemory(FEATURES, SLOTS, 4, 2, num_blocks=2), torch.empty(2, 3, 5)
    assert core(x)[0].shape == (2, 3, SLOTS, WIDTH)


def test_a_replaced_layer_of_another_size_is_refused():
    core = make_core()
    core.mlp[0].weight = torch.nn.Parameter(randn(WIDTH, 4))
    with pytest.raises(ValueError, match=r"expected torch.float64 \[8, 8\]"):
        core(randn(2, 3, FEATURES))
