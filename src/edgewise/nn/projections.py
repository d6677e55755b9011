"""Calling linear layers, or on many rows using their weights with our own products."""

from typing import Any

from torch import Tensor
from torch.nn import Parameter, Sequential

from edgewise.graph.modes import is_autocast
from edgewise.ops.linear import gains, has_many_rows, linear_maps
from edgewise.torch_compat import calls_only_forward

_PLAIN = {"torch.nn.modules.linear.Linear", "torch_geometric.nn.dense.linear.Linear"}


def project(x: Tensor, *layers: Any) -> tuple[Tensor, ...]:
    """`layer(x)` for each layer."""
    if has_many_rows(x) and only_weights_matter(x, *layers):
        maps = [(layer.weight, layer.bias) for layer in layers]
        if gains(x, [weight for weight, _ in maps]):
            return linear_maps(x, *maps)
    return tuple([layer(x) for layer in layers])


def pass_through(x: Any, network: Any) -> Any:
    """`network(x)`, where the linear layers of a plain `Sequential` go through `project`."""
    if not (has_many_rows(x) and type(network) is Sequential and calls_only_forward(network)):
        return network(x)
    for layer in network:
        (x,) = project(x, layer)
    return x


def only_weights_matter(x: Tensor, *layers: Any) -> bool:
    """False for linear layers that have to be called: lazy, hooked, wrapped or under autocast."""
    return all(map(_is_plain, layers)) and not is_autocast(x)


def _is_plain(layer: Any) -> bool:
    kind = type(layer)
    return (
        f"{kind.__module__}.{kind.__name__}" in _PLAIN
        and calls_only_forward(layer)
        and type(layer.weight) in (Parameter, Tensor)  # a quantised one may know only `linear`
    )
