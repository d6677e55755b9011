import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import edgewise as ew
from edgewise.ops import linear
from edgewise.ops.numba import linear as kernels

pytestmark = pytest.mark.usefixtures("on_few_rows")


@pytest.fixture
def launches(monkeypatch):
    seen, real = [], linear.kernel
    monkeypatch.setattr(linear, "kernel", lambda *name: seen.append(name) or real(*name))
    return seen


def problem(rows, inputs, outputs, dtype=torch.float64):
    """Three maps of the same rows: with a bias, with nothing, and with a row for each."""
    torch.manual_seed(0)

    def new(*shape):
        return torch.randn(shape, dtype=dtype, requires_grad=True)

    addends = new(outputs), None, new(rows, outputs + 2)
    return new(rows, inputs), [(new(outputs + n, inputs), b) for n, b in enumerate(addends)]


def plainly(x, *maps):
    return tuple(x @ weight.T + (0 if addend is None else addend) for weight, addend in maps)


def derivatives(function, x, maps):
    wanted = [t for t in (x, *sum(maps, ())) if t is not None and t.requires_grad]
    outputs = function(x, *maps)
    total = torch.cat(outputs, 1).sin().sum()
    plain = torch.autograd.grad(total, wanted, retain_graph=True)
    first = torch.autograd.grad(total, wanted, create_graph=True)
    return outputs, plain, first, torch.autograd.grad(sum(g.square().sum() for g in first), wanted)


@pytest.mark.parametrize("rows", [1, 5, 8, 71, 1031])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 4), (3, 97), (97, 3), (32, 31), (131, 64)])
def test_results_and_two_derivatives(launches, rows, inputs, outputs):
    x, maps = problem(rows, inputs, outputs)
    torch.use_deterministic_algorithms(True)  # fills new tensors with NaN
    try:
        found = derivatives(linear.linear_maps, x, maps)
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(launches) >= 3
    assert_close(found, derivatives(plainly, x, maps))


def test_float32_is_as_accurate_as_pytorch_at_any_thread_count(launches):
    x, maps = problem(5003, 67, 41, torch.float32)
    grads = [torch.randn(5003, weight.shape[0]) for weight, _ in maps]

    def run(function, dtype):
        wanted = [x, maps[0][1], *(weight for weight, _ in maps)]
        cast = [[t if t is None else t.to(dtype) for t in pair] for pair in maps]
        outputs = function(x.to(dtype), *cast)
        return *outputs, *torch.autograd.grad(outputs, wanted, [g.to(dtype) for g in grads])

    ours, theirs = run(linear.linear_maps, torch.float32), run(plainly, torch.float32)
    for found, plain, exact in zip(ours, theirs, run(plainly, torch.float64), strict=True):
        assert (found - exact).abs().max() <= 4 * (plain - exact).abs().max()
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert all(map(torch.equal, ours, run(linear.linear_maps, torch.float32)))
    finally:
        torch.set_num_threads(threads)
    assert len(launches) == 6


@pytest.mark.parametrize("frozen", ["rows", "matrices", "all but a bias"])
def test_frozen_inputs(frozen):
    x, maps = problem(13, 5, 7)
    x.requires_grad_(frozen == "matrices")
    for weight, _ in maps:
        weight.requires_grad_(frozen == "rows")
    maps[2][1].requires_grad_(frozen != "all but a bias")
    assert_close(derivatives(linear.linear_maps, x, maps), derivatives(plainly, x, maps))


@pytest.mark.parametrize(
    "strided",
    [
        lambda t: t.T.contiguous().T if t.dim() == 2 else t.repeat_interleave(2)[::2],
        lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
        lambda t: t[:1].expand(t.shape),
        lambda t: torch._neg_view(t),
    ],
)
def test_strided_inputs_and_gradients(strided):
    x, maps = problem(13, 5, 7)
    wanted = [x, *maps[0], *maps[2]]

    def run(function):
        outputs = function(strided(x), *([strided(t) for t in pair] for pair in maps[::2]))
        return outputs, torch.autograd.grad(outputs, wanted, [strided(y.detach()) for y in outputs])

    assert_close(run(linear.linear_maps), run(plainly))


def test_infinities_stay_in_their_rows_and_columns():
    x, maps = problem(13, 5, 7)
    with torch.no_grad():
        x[3, 4], x[7, 0], maps[1][0][7, 2] = torch.inf, torch.nan, -torch.inf
    wanted = [x, *(weight for weight, _ in maps)]

    def run(function):
        outputs = function(x, *maps)
        return outputs, torch.autograd.grad(sum(y.sum() for y in outputs), wanted)

    assert_close(run(linear.linear_maps), run(plainly), equal_nan=True)


def test_nothing_is_written_past_a_row():
    x, ((weight, bias), *_) = problem(13, 5, 7)
    room = torch.full((14, 40), 9.0, dtype=torch.float64)
    kernels.apply([(room[:13, :7], x, weight, bias)], transposed=True)
    assert_close(room[:13, :7], x @ weight.T + bias)
    assert (room[:, 7:] == 9).all() and (room[13] == 9).all()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda weight, bias: (weight[:, :4], bias),
        lambda weight, bias: (weight, bias[:3]),
        lambda weight, bias: (weight, bias.expand(12, -1)),
        lambda weight, bias: (weight.float(), bias),
    ],
)
def test_what_does_not_fit_gets_pytorchs_error(launches, spoil):
    x, maps = problem(13, 5, 7)
    with pytest.raises(RuntimeError):
        linear.linear(x, *spoil(*maps[0]))
    assert not launches


def test_other_types_and_backends_go_to_pytorch(launches):
    x, maps = problem(13, 5, 7, torch.bfloat16)
    assert_close(linear.linear(x, *maps[1]), plainly(x, maps[1])[0])
    x, maps = problem(13, 5, 7, torch.float32)
    with ew.backend("reference"):
        linear.linear(x, *maps[0]).sum().backward()
    with torch.autocast("cpu", torch.bfloat16):
        assert linear.linear(x, *maps[0]).dtype == torch.bfloat16
    assert_close(torch.func.grad(lambda x: linear.linear(x, *maps[0]).sum())(x), x.grad)
    assert not launches


def test_checkpoints_and_changes_in_place():
    x, maps = problem(13, 5, 7)
    out = checkpoint(lambda x: linear.linear(x, *maps[0]).relu_(), x, use_reentrant=False)
    expected = torch.autograd.grad(plainly(x, maps[0])[0].relu().sum(), x)
    assert_close(torch.autograd.grad(out.sum(), x), expected)
