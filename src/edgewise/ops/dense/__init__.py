"""The backend that calls PyTorch's fused attention on every pair, with a mask if need be."""

from edgewise.ops.dense import cpu
from edgewise.ops.dense.general import attention, largest_mask, refusal

__all__ = ["attention", "cpu", "largest_mask", "refusal"]
