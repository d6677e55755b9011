import json
from pathlib import Path

import numpy as np
import pytest
import torch
from memories import (
    FEATURES,
    HEADS,
    SLOTS,
    WIDTH,
    assert_same,
    make_core,
    randn,
    run_with_gradients,
)

import edgewise as ew
from edgewise.nn import RelationalMemory
from edgewise.nn.sonnet import variable_names

VECTORS = Path(__file__).parents[1] / "sonnet_vectors"
RECORDED = sorted(path.stem for path in VECTORS.glob("*.npz"))
SONNET_OPTIONS = [
    "mem_slots", "head_size", "num_heads", "num_blocks", "forget_bias", "input_bias",
    "gate_style", "attention_mlp_layers", "key_size",
]  # fmt: skip


def recorded(name):
    with np.load(VECTORS / f"{name}.npz", allow_pickle=False) as file:
        arrays = dict(file)
    config = json.loads(str(arrays.pop("config")))
    return arrays, {option: config[option] for option in SONNET_OPTIONS}


@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize("name", RECORDED)
def test_matches_sonnet(name, backend):
    arrays, options = recorded(name)
    core = RelationalMemory.from_sonnet(arrays, **options)
    want = {key: torch.from_numpy(array) for key, array in arrays.items()}
    x, memory = want["inputs"].requires_grad_(), want["initial_memory"].requires_grad_()
    with ew.backend(backend):
        outputs, last = core(x.transpose(0, 1), memory)
    outputs = outputs.flatten(2).transpose(0, 1)
    (outputs * want["loss_weights"]).sum().backward()
    found = {
        "outputs": outputs,
        "final_memory": last,
        "default_initial_memory": core.initial_memory(2),
        "grad_inputs": x.grad,
        "grad_initial_memory": memory.grad,
    }
    for ours, theirs in variable_names(core).items():
        found[f"grad/relational_memory/{theirs}"] = core.get_parameter(ours).grad
    assert all(key in found for key in want if key.startswith("grad"))
    if options["gate_style"]:
        with ew.backend("reference"):
            trace = core.inspect(x.transpose(0, 1), memory)
        found["input_gates"] = trace.input_gate.transpose(0, 1)
        found["forget_gates"] = trace.forget_gate.transpose(0, 1)
    torch.testing.assert_close(found, {key: want[key] for key in found}, rtol=0, atol=1e-10)


def test_from_sonnet_finds_its_scope_in_a_checkpoint():
    arrays, options = recorded("vector_unit")
    own = {k: v.astype("float32") for k, v in arrays.items() if k.startswith("relational_memory")}
    variables = {f"agent/{name}:0": array for name, array in own.items()} | {"step": np.array(7)}
    core = RelationalMemory.from_sonnet(variables, **options)
    assert torch.equal(core.mlp[1].weight, torch.tensor(own["relational_memory/mlp/linear_1/w"]))
    variables["agent/head/linear/w"] = np.zeros((2, 2))
    with pytest.raises(ValueError, match="choose one with name="):
        RelationalMemory.from_sonnet(variables, **options)
    named = RelationalMemory.from_sonnet(variables, name="agent/relational_memory", **options)
    assert_same(named.state_dict(), core.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attention_mlp_layers": 3}, "mlp/linear_2/b is missing"),
        ({"gate_style": None}, "linear_2/b has no place"),
        ({"key_size": 2}, r"linear_1/w is \[8, 24\], but the options need \[8, 16\]"),
        ({"variant": "patent"}, "fit variant='sonnet'"),
    ],
)
def test_from_sonnet_refuses_options_that_do_not_fit(change, message):
    arrays, options = recorded("vector_unit")
    with pytest.raises(ValueError, match=message):
        RelationalMemory.from_sonnet(arrays, **options | change)


def test_initialisation_is_sonnets():
    torch.manual_seed(0)
    layer = RelationalMemory(400, 2, 100).embed
    assert layer.weight.abs().max() <= 2 / 20
    assert layer.weight.std().item() == pytest.approx(0.88 / 20, rel=0.02)  # cut off at 2σ
    assert not layer.bias.any()


def test_steps_equal_the_sequence():
    core, x, reset = make_core(), randn(4, 6, FEATURES), torch.rand(4, 6) < 0.3

    def by_steps(x, memory, reset):
        steps = [memory := core.step(x[:, t], memory, reset=reset[:, t]) for t in range(6)]
        return torch.stack(steps, dim=1), memory

    arguments = core, x, randn(4, SLOTS, WIDTH)
    assert_same(
        run_with_gradients(*arguments, by_steps, reset=reset),
        run_with_gradients(*arguments, reset=reset),
    )


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_reset_starts_one_row_afresh(backend):
    core, x = make_core(), randn(2, 6, FEATURES).requires_grad_()
    reset = torch.zeros(2, 6, dtype=torch.bool)
    reset[0, 4] = True
    with ew.backend(backend):
        outputs, last = core(x, reset=reset)
        assert_same(outputs[:1, 4:], core(x[:1, 4:])[0])
        assert_same(outputs[1], core(x)[0][1])
    last.square().sum().backward()
    assert not x.grad[0, :4].any() and x.grad[1, :4].all()


def test_a_zeroed_memory_has_identical_slots_for_good():
    core, x = make_core(), randn(1, 9, FEATURES)
    zeroed, proper = core(x, torch.zeros_like(core.initial_memory(1)))[1], core(x)[1]
    assert_same(zeroed[0, 0], zeroed[0, 1])
    assert not torch.allclose(proper[0, 0], proper[0, 1])


def test_padding_affects_nothing():
    core, x, memory, lengths = make_core(), randn(3, 5, FEATURES), randn(3, SLOTS, WIDTH), [2, 0, 5]

    def one_by_one(x, memory):
        runs = [core(x[i : i + 1, :n], memory[i : i + 1]) for i, n in enumerate(lengths)]
        outputs = torch.nn.utils.rnn.pad_sequence([run[0][0] for run in runs], batch_first=True)
        return outputs, torch.cat([run[1] for run in runs])

    x[0, 2:] = x[1] = torch.nan
    expected = run_with_gradients(core, x, memory, one_by_one)
    assert_same(run_with_gradients(core, x, memory, lengths=lengths), expected)
    assert_same(run_with_gradients(core, x, memory, lengths=torch.tensor(lengths)), expected)


def test_empty_batches_and_sequences():
    core = make_core()
    assert core(randn(0, 4, FEATURES))[0].shape == (0, 4, SLOTS, WIDTH)
    outputs, memory = core(randn(2, 0, FEATURES))
    assert outputs.shape == (2, 0, SLOTS, WIDTH)
    assert torch.equal(memory, core.initial_memory(2))


def test_the_last_memory_may_be_changed_in_place():
    outputs, memory = make_core()(randn(2, 3, FEATURES))
    memory.zero_()
    assert outputs[:, -1].all()


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_checkpointing_changes_no_result_and_keeps_little(backend):
    x, memory, reset = randn(2, 23, FEATURES), randn(2, SLOTS, WIDTH), torch.rand(2, 23) < 0.2
    results, kept = [], []

    def count(tensor):
        kept[-1] += tensor.numel()
        return tensor

    for core in (make_core(), make_core(checkpoint_steps=5)):

        def forward(x, memory, core=core):  # backward runs outside both contexts
            with ew.backend(backend), torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
                return core(x, memory, reset=reset)

        kept.append(0)
        results.append(run_with_gradients(core, x, memory, forward))
    assert_same(*results)
    assert kept[1] <= x.numel() + reset.numel() + 5 * memory.numel() < kept[0] / 10


def test_inspection_shows_what_the_module_does():
    core, x = make_core(num_blocks=2, input_rows=4), randn(2, 5, 4, FEATURES)
    arguments = {"reset": torch.rand(2, 5) < 0.4, "lengths": [5, 3]}
    trace = core.inspect(x, **arguments)
    assert_same(trace.outputs, core(x, **arguments)[0])
    assert trace.attention.shape == (2, 5, 2, HEADS, SLOTS, SLOTS + 4)
    assert_same(trace.attention[0].sum(-1), torch.ones(5, 2, HEADS, SLOTS).double())
    assert not trace.attention[1, 3:].any() and not trace.forget_gate[1, 3:].any()

    with ew.nn.record_attention(torch.nn.ModuleDict({"core": core})) as records:
        core(x, **arguments)
    assert len(records["core"]) == 5 * 2
    weights = records["core"][3].weights.view(2, SLOTS, SLOTS + 4, HEADS)
    assert_same(weights.movedim(-1, 1), trace.attention[:, 1, 1])


def test_inspected_gates_follow_a_reset():
    core, x = make_core(), randn(1, 3, FEATURES)
    trace = core.inspect(x, reset=torch.tensor([[False, False, True]]))
    assert_same(trace.input_gate[:, 2:], core.inspect(x[:, 2:]).input_gate)


def test_without_gates_rows_may_vary_in_number_and_order():
    core = make_core(gate_style=None, num_blocks=2)
    for rows in (0, 2, 7):
        x = randn(2, 3, rows, FEATURES)
        assert_same(core(x.flip(2)), core(x))


@pytest.mark.parametrize(
    ("x", "arguments", "error", "message"),
    [
        (randn(2, 4), {}, ValueError, r"x must be \[batch, time, 5 features\], got \[2, 4\]"),
        (randn(2, 4, 6), {}, ValueError, "5 features"),
        (randn(2, 4, 3, 5), {}, ValueError, "input_rows"),
        (randn(2, 4, 5).float(), {}, TypeError, "x is torch.float32 but the module"),
        (randn(2, 4, 5).to("meta"), {}, ValueError, "x is on meta"),
        (randn(2, 4, 5), {"memory": randn(1, 3, 8)}, ValueError, r"= \[2, 3, 8\]"),
        (randn(2, 4, 5), {"reset": torch.zeros(2, 4)}, TypeError, "torch.bool"),
        (randn(2, 4, 5), {"reset": torch.zeros(4, 2).bool()}, ValueError, "reset must be"),
        (randn(2, 4, 5), {"lengths": [4, 5]}, ValueError, "between 0 and 4"),
        (randn(2, 4, 5), {"lengths": [4, -1]}, ValueError, "between 0 and 4"),
        (randn(2, 4, 5), {"lengths": [4.0, 1.5]}, TypeError, "whole numbers"),
    ],
)
def test_bad_input_is_refused(x, arguments, error, message):
    with pytest.raises(error, match=message):
        make_core()(x, **arguments)


@pytest.mark.parametrize(
    "option",
    [{"num_blocks": 0}, {"gate_style": "none"}, {"variant": "paper"}, {"checkpoint_steps": 0}],
)
def test_bad_options_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        make_core(**option)
