"""Whether PyTorch is tracing, transforming or watching our calls, and stepping outside that."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from edgewise.torch_compat import (
    are_ordinary_tensors,
    are_transforms_active,
    disable_transforms,
    is_profiler_enabled,
)


def is_autocast(x: torch.Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled("cpu" if x.is_cpu else x.device.type)


def are_plain(tensors: Sequence[Any]) -> bool:
    """Whether PyTorch's dispatcher has nothing to do. Going round it halves a small call's cost."""
    return are_ordinary_tensors(tensors) and not is_profiler_enabled()


def lasting() -> AbstractContextManager[Any]:
    """Make tensors that stay usable after `inference_mode` or a `torch.func` transform ends."""
    if torch.compiler.is_compiling() or are_transforms_active():
        return _outside_transforms()
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


@contextmanager
def _outside_transforms() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), disable_transforms():
        yield
