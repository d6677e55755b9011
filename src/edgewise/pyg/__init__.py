"""Running PyG's layers on our operators. PyG itself loads when `from_pyg` is called."""

import platform
from functools import cache

import torch
from torch import nn


def from_pyg[Model: nn.Module](model: Model) -> Model:
    """Move the PyG layers of `model`, or a bare layer, onto our operators, in place.

    It converts `GATConv`, `GATv2Conv`, `TransformerConv`, `GCNConv`, `SAGEConv`, `GINConv`,
    `GINEConv` and `GPSConv`. Calls, results, gradients, parameters and `state_dict` keys stay as
    they were. Whatever cannot be reproduced exactly runs PyG's own code, and one warning says so.
    Raises `ImportError` if PyG is missing or does not work on this Python and PyTorch.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"from_pyg takes a torch.nn.Module, got {type(model).__name__}; "
            "for a Data or Batch use Graph.from_pyg"
        )
    _check_pyg_is_usable()
    from edgewise.pyg.conversion import convert

    convert(model)
    return model


@cache
def _check_pyg_is_usable() -> None:
    """Try PyG instead of comparing versions, so that a release that has caught up is accepted."""
    try:
        from torch_geometric.nn import SimpleConv

        SimpleConv()  # has no parameters, so it draws no random numbers
    except (ImportError, AttributeError, TypeError) as error:
        raise ImportError(
            f"from_pyg cannot use PyG on Python {platform.python_version()} with torch "
            f"{torch.__version__} ({type(error).__name__}: {error}). PyG 2.8 needs Python 3.12 to "
            "3.14 and torch 2.11 to 2.15: on such a Python, install edgewise with the pyg extra."
        ) from None
