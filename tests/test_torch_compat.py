"""Each private PyTorch API behaves as edgewise assumes, and edgewise works without it."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from edgewise import torch_compat

ALL_NAMES = ",".join(torch_compat.PRIVATE_NAMES)


def evaluate_inside(transform, predicate):
    """Return `predicate()` as evaluated in a function that is called through `transform`."""
    results = []

    def function(x):
        results.append(predicate())
        return x.sum()

    transform(function)(torch.ones(2))
    return results[0]


def test_installed_torch_has_every_name():
    assert [path for path, exists in torch_compat.PRIVATE_NAMES.items() if not exists] == []


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap])
def test_are_transforms_active(transform):
    assert evaluate_inside(transform, torch_compat.are_transforms_active)
    assert not torch_compat.are_transforms_active()


def test_disable_transforms():
    def create_tensors():
        with torch_compat.disable_transforms():
            unwrapped = torch.ones(1)
        return [torch.func.debug_unwrap(x) is x for x in (unwrapped, torch.ones(1))]

    assert evaluate_inside(torch.func.grad, create_tensors) == [True, False]


def test_is_profiler_enabled():
    with torch.autograd.profiler.profile():
        assert torch_compat.is_profiler_enabled()
    assert not torch_compat.is_profiler_enabled()


def test_is_forward_ad_active():
    with forward_ad.dual_level():
        assert torch_compat.is_forward_ad_active()
    assert not torch_compat.is_forward_ad_active()


def test_is_traced():
    with FakeTensorMode():
        assert torch_compat.is_traced()
    assert evaluate_inside(make_fx, torch_compat.is_traced)
    assert not torch_compat.is_traced()


def test_are_ordinary_tensors():
    class Subclass(torch.Tensor):
        pass

    x = torch.ones(2)
    assert torch_compat.are_ordinary_tensors([x, None, torch.nn.Parameter(x)])
    for special in x.to_sparse(), x.to("meta"), x.as_subclass(Subclass), x.cfloat().conj().imag:
        assert not torch_compat.are_ordinary_tensors([x, special])
    assert not evaluate_inside(torch.func.vmap, lambda: torch_compat.are_ordinary_tensors([x]))


def test_assert_in_graph():
    def check_positive(x):
        torch_compat.assert_in_graph((x > 0).all(), "x must be positive")
        return x + 1

    compiled = torch.compile(check_positive, fullgraph=True, backend="eager")
    assert compiled(torch.ones(1)).item() == 2
    with pytest.raises(RuntimeError, match="x must be positive"):
        compiled(torch.zeros(1))


def test_get_direct_apply():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: 7 * grad)

    x = torch.ones((), requires_grad=True)
    out = torch_compat.get_direct_apply(Double)(x)
    out.backward()
    assert (out.item(), x.grad.item()) == (2, 7)


def test_direct_apply_calls_setup_context_without_inspecting_signatures(monkeypatch):
    class Square(torch.autograd.Function):
        forward = staticmethod(lambda x: x * x)
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
        backward = staticmethod(lambda ctx, grad: 2 * ctx.saved_tensors[0] * grad)

    x, apply = torch.tensor(3.0, requires_grad=True), torch_compat.get_direct_apply(Square)
    with monkeypatch.context() as patch:
        patch.delattr("inspect.signature")
        out = apply(x)
    out.backward()
    assert (out.item(), x.grad.item()) == (9, 6)


def test_has_saved_tensor_hooks():
    with torch.autograd.graph.save_on_cpu():
        assert torch_compat.has_saved_tensor_hooks()
    assert not torch_compat.has_saved_tensor_hooks()


def test_get_backward_pass_id():
    x, ids = torch.ones((), requires_grad=True), [torch_compat.get_backward_pass_id()]
    x.register_hook(lambda grad: ids.append(torch_compat.get_backward_pass_id()))
    for _ in range(2):
        (2 * x).backward()
    assert -1 == ids[0] < ids[1] < ids[2]


def test_are_gradients_batched():
    x, results = torch.ones((), requires_grad=True), []
    out = 2 * x
    out.register_hook(lambda grad: results.append(torch_compat.are_gradients_batched()))
    torch.autograd.grad(out, x, torch.ones(3), retain_graph=True, is_grads_batched=True)
    torch.autograd.grad(out, x)
    assert results == [True, False]


def test_track_modification():
    x = torch.ones(2)
    is_modified = torch_compat.track_modification(x)
    assert not is_modified()
    x[0] = 3
    assert is_modified()


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_module_hooks_are_detected(kind):
    module = torch.nn.Linear(1, 1)
    with getattr(module, f"register_{kind}_hook")(print):
        assert not torch_compat.calls_only_forward(module)
        assert torch_compat.has_forward_hooks(module) == kind.startswith("forward")
    assert torch_compat.calls_only_forward(module)
    assert not torch_compat.has_forward_hooks(module)


def test_global_hooks_and_compiled_modules_are_detected():
    module = torch.nn.Linear(1, 1)
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert not torch_compat.calls_only_forward(module)
    module.compile(backend="eager")
    assert not torch_compat.calls_only_forward(module)


def test_cpu_flash_attention():
    inputs, saved = [torch.randn(2, 3, 5, 7, requires_grad=True) for _ in range(3)], []
    out, log_sum_exp = torch_compat.cpu_flash_attention(*inputs, 0.0, True, scale=0.3)
    expected = scaled_dot_product_attention(*inputs, is_causal=True, scale=0.3)
    assert_close(out, expected)
    grad = torch.randn_like(out)
    with torch.no_grad():
        gradients = torch_compat.cpu_flash_attention_backward(
            grad, *inputs, out, log_sum_exp, 0.0, True, scale=0.3
        )
    assert_close(gradients, torch.autograd.grad(expected, inputs, grad))
    out.grad_fn.register_hook(lambda *_: saved.extend(torch_compat.get_saved_attention_inputs()))
    out.backward(grad)
    assert_close(saved, inputs)


@pytest.mark.parametrize(
    ("dtype", "feature"), [(torch.bfloat16, "avx512_bf16"), (torch.float16, "avx512_fp16")]
)
def test_has_cpu_instructions(dtype, feature):
    is_native = torch_compat.has_cpu_instructions(dtype)
    assert isinstance(is_native, bool)
    assert is_native or not torch.cpu.get_capabilities().get(feature)


def test_parallel_for_covers_the_range_once():
    calls = []

    @ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    def record_range(start, stop, context):
        calls.extend((index, context) for index in range(start, stop))

    address = ctypes.cast(record_range, ctypes.c_void_p).value
    assert torch_compat.parallel_for(3, 11, 1, address, 42) == 0
    assert sorted(calls) == [(index, 42) for index in range(3, 11)]


@pytest.fixture(scope="module")
def fallback_errors():
    script = Path(__file__).with_name("hide_private_api.py")
    command = [sys.executable, script, *torch_compat.PRIVATE_NAMES, ALL_NAMES]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.xdist_group("fallback_errors")
@pytest.mark.parametrize("names", [*torch_compat.PRIVATE_NAMES, pytest.param(ALL_NAMES, id="all")])
def test_missing_names_fall_back_with_one_warning(fallback_errors, names):
    assert fallback_errors[names] is None, fallback_errors[names]
