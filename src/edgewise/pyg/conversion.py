"""Giving each supported layer the class of its adapter. PyG's own classes are never touched."""

from typing import Any

from torch import nn

from edgewise.pyg.attention import GATConv, GATv2Conv, GPSConv, TransformerConv
from edgewise.pyg.convolutions import GCNConv, GINConv, GINEConv, SAGEConv
from edgewise.pyg.fallback import Converted, Notices
from edgewise.pyg.graphs import begin_forward_pass, end_forward_pass

_ADAPTERS: dict[Any, Any] = {
    adapter.__bases__[-1]: adapter
    for adapter in (
        GATConv,
        GATv2Conv,
        GPSConv,
        TransformerConv,
        GCNConv,
        GINConv,
        GINEConv,
        SAGEConv,
    )
}


def convert(model: nn.Module) -> None:
    notices, obstacles, converted_count = Notices(), [], 0
    layer: Any
    for path, layer in list(model.named_modules()):
        kind = type(layer)
        if not issubclass(kind, tuple(_ADAPTERS)) or issubclass(kind, Converted):
            continue
        name = f"{path} ({kind.__name__})" if path else kind.__name__
        if kind not in _ADAPTERS:
            obstacles.append((name, "it is a subclass"))
            continue
        layer.__class__ = _ADAPTERS[kind]
        layer.adopt(name, notices)
        converted_count += 1
        if reason := layer.obstacle():
            obstacles.append((name, reason))
    if converted_count > 1:
        model.register_forward_pre_hook(begin_forward_pass)
        model.register_forward_hook(end_forward_pass, always_call=True)
    notices.warn(obstacles)
