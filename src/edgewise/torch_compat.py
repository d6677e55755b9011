"""Every use of PyTorch's private API, each with a slower fallback on the public API.

Names are resolved once, on import. If PyTorch lacks any of them, one warning lists those, and only
the functions that need them fall back. A predicate that cannot be evaluated returns the value that
disables the optimisation it guards.
"""

import ctypes
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, reduce
from operator import attrgetter, or_
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

PRIVATE_NAMES: dict[str, bool] = {}
"""Whether each name that this module has looked up exists, by its path below `torch`."""


def _resolve_name(path: str, fallback: Any = None) -> Any:
    """Return `torch.<path>`, or `fallback` if there is no such attribute."""
    try:
        value = attrgetter(path)(torch)
    except AttributeError:
        PRIVATE_NAMES[path] = False
        return fallback
    PRIVATE_NAMES[path] = True
    return value


def _has_names(*paths: str) -> bool:
    for path in paths:
        _resolve_name(path)
    return all(PRIVATE_NAMES[path] for path in paths)


# Transforms, tracers and the dispatcher


class _TransformProbe(torch.autograd.Function):
    """`torch.func` transforms reject a function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _detect_transforms() -> bool:
    if is_compiling():
        return True
    try:
        _TransformProbe.apply()
    except RuntimeError:
        return True
    return False


are_transforms_active = _resolve_name("_C._are_functorch_transforms_active", _detect_transforms)
"""Return whether a `torch.func` transform may be running."""
disable_transforms = _resolve_name("_C._DisableFuncTorch", nullcontext)
"""A context in which `torch.func` transforms do not wrap new tensors."""
is_profiler_enabled = _resolve_name("autograd._profiler_enabled", lambda: True)

_HAS_DUAL_LEVEL = _has_names("autograd.forward_ad._current_level")


def is_forward_ad_active() -> bool:
    if _HAS_DUAL_LEVEL:
        return forward_ad._current_level >= 0
    if is_compiling():
        return True
    probe = torch.empty(0)  # outside a dual level, `unpack_dual` returns its argument
    return forward_ad.unpack_dual(probe).primal is not probe


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting` returns True under `torch.compile` too.

    Releases without the private flag have fixed that, so they need no warning.
    """
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


_is_jit_tracing = _resolve_name("jit.is_tracing", lambda: False)  # public, but being removed
_get_dispatch_mode = _resolve_name("_C._get_dispatch_mode")
_FAKE = _resolve_name("_C._TorchDispatchModeKey.FAKE")
_PROXY = _resolve_name("_C._TorchDispatchModeKey.PROXY")
_HAS_DISPATCH_MODES = all(x is not None for x in (_get_dispatch_mode, _FAKE, _PROXY))


def is_traced() -> bool:
    """Return whether new tensors are fake or recorded by a tracer: neither cache nor read them."""
    if is_compiling() or _is_jit_tracing():
        return True
    if _HAS_DISPATCH_MODES:
        return _get_dispatch_mode(_FAKE) is not None or _get_dispatch_mode(_PROXY) is not None
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None or type(torch.empty(0)) is not Tensor


_get_tensor_keys = _resolve_name("_C._dispatch_keys")
_get_thread_keys = _resolve_name("_C._dispatch_tls_local_include_set")
_ORDINARY_KEYS = (
    "CPU CUDA AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA ADInplaceOrView BackendSelect"
)


def _compute_special_key_mask() -> int:
    """Return the bits of all dispatch keys but `_ORDINARY_KEYS`, or 0 if they are unavailable."""
    parse_key = _resolve_name("_C._dispatch_key_parse")
    if not (
        _has_names("_C.DispatchKeySet.raw_repr")
        and parse_key
        and _get_tensor_keys
        and _get_thread_keys
        # Otherwise a graph may cache index tensors that only the dispatcher can unwrap.
        and disable_transforms is not nullcontext
    ):
        return 0
    key_sets = (torch._C.DispatchKeySet(parse_key(key)) for key in _ORDINARY_KEYS.split())
    return ~reduce(or_, key_sets).raw_repr()


_SPECIAL_KEY_MASK = _compute_special_key_mask()


def are_ordinary_tensors(tensors: Sequence[Any]) -> bool:
    """Return whether each is None or a dense tensor, and no tracer, transform or mode is active."""
    if (
        is_compiling()
        or not _SPECIAL_KEY_MASK
        or _get_thread_keys().raw_repr() & _SPECIAL_KEY_MASK
        or has_torch_function(tensors)
    ):
        return False
    for x in tensors:
        if x is not None and _get_tensor_keys(x).raw_repr() & _SPECIAL_KEY_MASK:
            return False
    return True


def _assert_in_python(condition: Tensor, message: str) -> None:
    # Dynamo turns an assertion with a literal message into a node of the graph.
    assert condition, "edgewise received a tensor with values outside the valid range"


assert_in_graph = _resolve_name("_assert_async", _assert_in_python)
"""Make compiled code raise `RuntimeError(message)` unless the scalar `condition` is true."""


# Autograd

_HAS_BASE_APPLY = _has_names("_C._FunctionBase.apply")


def _inline_setup_context(function: Any) -> Any:
    """With a `setup_context`, each `apply` spends 20 µs on the signature of `forward`."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        outputs = function.forward(*arguments)
        function.setup_context(ctx, arguments, outputs)
        return outputs

    methods = {"forward": staticmethod(forward), "backward": staticmethod(function.backward)}
    return type(function.__name__, (torch.autograd.Function,), methods)


def get_direct_apply(function: Any) -> Callable[..., Any]:
    """Return a faster `function.apply`, for ordinary tensors only. Call this once per class."""
    if "setup_context" in vars(function):
        function = _inline_setup_context(function)
    return super(torch.autograd.Function, function).apply if _HAS_BASE_APPLY else function.apply


_get_saved_tensor_hooks = _resolve_name("_C._autograd._top_saved_tensors_default_hooks")


def has_saved_tensor_hooks() -> bool:
    """Return whether `saved_tensors_hooks` may be active, as it is under checkpointing."""
    return _get_saved_tensor_hooks is None or _get_saved_tensor_hooks(True) is not None


def _detect_backward_pass() -> int:
    from torch.utils.module_tracker import ModuleTracker

    return 0 if ModuleTracker().is_bw else -1


get_backward_pass_id = _resolve_name("_C._current_graph_task_id", _detect_backward_pass)
"""Return the id of the running backward pass, or -1 outside one."""

_is_key_included = _resolve_name("_C._dispatch_tls_is_dispatch_key_included")


def are_gradients_batched() -> bool:
    """Return whether a backward pass with `is_grads_batched=True` may be running.

    It uses an older `vmap` than `torch.func`'s, which ignores the rules that operators register.
    """
    if is_compiling():
        return False
    if _is_key_included is not None:
        return _is_key_included("VmapMode")
    try:
        torch.rand(0)  # `vmap` rejects random operations
    except RuntimeError:
        return True
    return False


_HAS_VERSION_COUNTER = _has_names("Tensor._version")


def track_modification(tensor: Tensor) -> Callable[[], bool]:
    """Return a predicate for whether `tensor` has been modified in place since this call."""
    if _HAS_VERSION_COUNTER:
        version = tensor._version
        return lambda: tensor._version != version
    snapshot = tensor.detach().clone()
    return lambda: not torch.allclose(tensor, snapshot, rtol=0, atol=0, equal_nan=True)


# Module hooks


def _has_module_attributes(*names: str) -> bool:
    module = torch.nn.Module()
    exists = {f"nn.Module().{name}": hasattr(module, name) for name in names}
    PRIVATE_NAMES.update(exists)
    return all(exists.values())


_HAS_HOOK_ATTRIBUTES = _has_module_attributes(
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_compiled_call_impl",
)
_has_global_hooks = _resolve_name("nn.modules.module._has_any_global_hook", lambda: True)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Return whether `module` may have forward hooks or pre-hooks of its own."""
    return not _HAS_HOOK_ATTRIBUTES or bool(module._forward_pre_hooks or module._forward_hooks)


def calls_only_forward(module: torch.nn.Module) -> bool:
    """Return whether calling `module` runs its class's `forward` and nothing else."""
    return _HAS_HOOK_ATTRIBUTES and not (
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or _has_global_hooks()
        or "forward" in vars(module)
        or module._compiled_call_impl
    )


# The fused attention kernel for CPUs

cpu_flash_attention = _resolve_name("_scaled_dot_product_flash_attention_for_cpu")
cpu_flash_attention_backward = _resolve_name(
    "ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default"
)
_get_autograd_node = _resolve_name("_C._current_autograd_node")
_FLASH_NODE = "_C._functions.ScaledDotProductFlashAttentionForCpuBackward0"
HAS_CPU_FLASH_ATTENTION = _has_names(
    *(f"{_FLASH_NODE}._saved_{name}" for name in ("query", "key", "value"))
) and all((cpu_flash_attention, cpu_flash_attention_backward, _get_autograd_node))
"""If False, call neither kernel, nor `get_saved_attention_inputs`."""


def get_saved_attention_inputs() -> tuple[Tensor, Tensor, Tensor]:
    """Return the query, key and value, from within a hook on `cpu_flash_attention`'s `grad_fn`."""
    node = _get_autograd_node()
    return node._saved_query, node._saved_key, node._saved_value


_HALF_PRECISION_CHECKS = {
    dtype: _resolve_name(f"ops.mkldnn._is_mkldnn_{name}_supported", lambda: False)
    for dtype, name in ((torch.bfloat16, "bf16"), (torch.float16, "fp16"))
    if torch.backends.mkldnn.is_available()
}


@cache
def has_cpu_instructions(dtype: torch.dtype) -> bool:
    """Return whether PyTorch has native CPU instructions for the half-precision `dtype`."""
    return dtype in _HALF_PRECISION_CHECKS and _HALF_PRECISION_CHECKS[dtype]()


# The intra-op thread pool

_RangeFunction = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def _run_serially(begin: int, end: int, grain_size: int, function: int, context: int) -> int:
    _RangeFunction(function)(begin, end, context)
    return 0


def _load_parallel_for() -> Callable[[int, int, int, int, int], int]:
    try:
        # Except on Windows, a library's handle also finds the symbols of its dependencies.
        library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
        function = library.torch_parallel_for
    except (AttributeError, OSError):
        PRIVATE_NAMES["torch_parallel_for"] = False
        return _run_serially
    PRIVATE_NAMES["torch_parallel_for"] = True
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function


parallel_for = _load_parallel_for()
"""`(begin, end, grain_size, function, context)`: call the C function `function(start, stop,
context)` on subranges of `[begin, end)`, on PyTorch's threads. Return 0 on success."""


if not all(PRIVATE_NAMES.values()):
    warnings.warn(
        f"torch {torch.__version__} lacks "
        f"{', '.join(path for path, exists in PRIVATE_NAMES.items() if not exists)}; "
        "edgewise falls back to slower public APIs. Upgrade edgewise or use an earlier torch.",
        stacklevel=1,
    )
