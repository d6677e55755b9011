"""The kernels as PyTorch operators, so that `torch.compile` and `torch.func` can see through calls.

These trust their arguments: only the public functions, which validate, may call them. Attention's
`tensors` are query, key, value, bias, edge key, edge value, score weight and dropout seed.
Aggregation's are x, weight and edge term. `by_target` and `by_source` are the fields of an
`Adjacency`, followed for Triton by those of its `Schedule`.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from edgewise.graph.modes import are_plain
from edgewise.ops.tables import computing_type

_library = torch.library.Library("edgewise", "FRAGMENT")
_DEVICES = {"numba": ["CPU"], "triton": ["CUDA", "CPU"]}  # Triton's interpreter takes CPU tensors


@cache
def kernel(backend: str, module: str, function: str) -> Any:
    """Numba and Triton take a while to import, so they wait for the first call."""
    return getattr(import_module(f"edgewise.ops.{backend}.{module}"), function)


def _one_by_one(operator: Any, info: Any, axes: Any, *arguments: Any) -> Any:
    """The rule for `vmap`."""

    def select(index: int, argument: Any, axis: Any) -> Any:
        if isinstance(axis, list):
            return [select(index, *pair) for pair in zip(argument, axis, strict=True)]
        return argument if axis is None else argument.select(axis, index)

    results = [operator(*select(i, arguments, list(axes))) for i in range(info.batch_size)]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    sequence_type = type(results[0])
    stacked = sequence_type(map(torch.stack, zip(*results, strict=True)))
    return stacked, sequence_type([0] * len(stacked))


def _negations_applied(argument: Any) -> Any:
    """PyTorch turns a negated view into real numbers for an operator, but not in a `Tensor?[]`."""
    if not isinstance(argument, list):
        return argument
    return [x.resolve_neg() if isinstance(x, Tensor) else x for x in argument]


def _define(
    module: str, function: str, schema: str, shapes: Callable[..., Any], *backends: str
) -> dict[str, Any]:
    """Return each backend's operator. `shapes` takes the backend's name first."""
    return {
        name: _define_for(name, module, function, schema, partial(shapes, name))
        for name in backends
    }


def _define_for(
    backend: str, module: str, function: str, schema: str, shapes: Callable[..., Any]
) -> Any:
    tags = [torch.Tag.pt2_compliant_tag]
    name = _library.define(f"{backend}_{module}_{function}{schema}", tags=tags)

    def implementation(*arguments: Any) -> Any:
        return kernel(backend, module, function)(*map(_negations_applied, arguments))

    for device in _DEVICES[backend]:
        _library.impl(name, implementation, device)
    torch.library.register_fake(f"edgewise::{name}", shapes, lib=_library)
    operator = getattr(torch.ops.edgewise, name).default
    torch.library.register_vmap(operator, partial(_one_by_one, operator), lib=_library)
    # In backward, the gradient and the saved results come before the list of inputs.
    leading = schema[: schema.index("Tensor?[] tensors")].count(",")

    def call(*arguments: Any) -> Any:
        if are_plain((*arguments[:leading], *arguments[leading])):
            return kernel(backend, module, function)(*arguments)
        return operator(*arguments)

    return call


def _get_result_type(backend: str, like: Tensor) -> torch.dtype:
    """The GPU kernels round as they store, and the CPU kernels leave that to the caller."""
    return like.dtype if backend == "triton" else computing_type(like)


def _attention_shapes(backend: str, tensors: Any, by_target: Any, num_edges: int, *_: Any) -> Any:
    query, _, value = tensors[:3]
    targets, heads = query.shape[:2]
    shape = (num_edges, heads) if value is None else (targets, heads, value.shape[2])
    return (
        query.new_empty(shape, dtype=_get_result_type(backend, query if value is None else value)),
        query.new_empty((2 * targets, heads), dtype=computing_type(query)),
    )


def _gradient_shapes(backend: str, grad: Tensor, *arguments: Any) -> list[Tensor]:
    """The first two lists among the arguments are the inputs, and which of them need gradients."""
    tensors, needed, *_ = (x for x in arguments if isinstance(x, list | tuple))
    return [
        grad.new_empty(x.shape, dtype=_get_result_type(backend, x))
        for x, need in zip(tensors, needed, strict=True)
        if need
    ]


def _aggregation_shape(
    backend: str, tensors: Any, by_target: Any, num_edges: int, reduce: str, per_edge: bool
) -> Tensor:
    x = tensors[0]
    dtype = computing_type(x) if reduce in ("max", "min") else _get_result_type(backend, x)
    return x.new_empty(by_target[0].shape[0] - 1, x.shape[1], dtype=dtype)


def _memory_shapes(backend: str, tensors: Any, *options: Any) -> Any:
    return tuple(
        map(tensors[0].new_empty, kernel(backend, "memory", "result_shapes")(tensors, *options))
    )


attention_forward = _define(
    "attention",
    "forward",
    "(Tensor?[] tensors, Tensor?[] by_target, SymInt num_edges, float factor, float rate)"
    " -> (Tensor, Tensor)",
    _attention_shapes,
    *_DEVICES,
)
attention_backward = _define(
    "attention",
    "backward",
    "(Tensor grad, Tensor? result, Tensor state, Tensor?[] tensors, bool[] needed,"
    " Tensor?[] by_target, Tensor?[] by_source, SymInt num_edges, float factor, float rate)"
    " -> Tensor[]",
    _gradient_shapes,
    *_DEVICES,
)
aggregation_forward = _define(
    "aggregation",
    "forward",
    "(Tensor?[] tensors, Tensor?[] by_target, SymInt num_edges, str reduce, bool per_edge)"
    " -> Tensor",
    _aggregation_shape,
    *_DEVICES,
)
aggregation_backward = _define(
    "aggregation",
    "backward",
    "(Tensor grad, Tensor? out, Tensor?[] tensors, bool[] needed, Tensor?[] by_target,"
    " Tensor?[] by_source, SymInt num_edges, str reduce, bool per_edge) -> Tensor[]",
    _gradient_shapes,
    *_DEVICES,
)
memory_forward = _define(
    "memory",
    "forward",
    "(Tensor?[] tensors, Scalar[] form, bool keep) -> (Tensor, Tensor)",
    _memory_shapes,
    *_DEVICES,
)
memory_backward = _define(
    "memory",
    "backward",
    "(Tensor grad, Tensor tape, Tensor?[] tensors, bool[] needed, Scalar[] form) -> Tensor[]",
    _gradient_shapes,
    *_DEVICES,
)
