"""Dropout as a hash of seed, edge and head.

No mask is stored, and every backend drops the same weights. The hash uses only operators that
int64 tensors and both kinds of kernel's 32-bit lanes share, and its products fit in 63 bits.
"""

from typing import Any

import torch
from torch import Tensor

WORD = 0xFFFFFFFF
LEVELS = 2**24
"""A draw is a whole number below this, so float32 holds it exactly."""
LANES = 16
"""Features are dropped as if each run of this many numbers were the heads of one edge."""


def new_seed(device: torch.device) -> Tensor:
    return torch.randint(WORD + 1, (2,), device=device)


def mix(word: Any) -> Any:
    # The multipliers come from Wellons's search for low-bias 32-bit hashes.
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & WORD
    word = ((word ^ (word >> 15)) * 0x735A2D97) & WORD
    return word ^ (word >> 15)


def draw(first_seed: Any, second_seed: Any, edge_low: Any, edge_high: Any, head: Any) -> Any:
    """A uniform draw for one weight, from the two 32-bit halves of its edge's number."""
    place = (head * 0x3C6EF373 + edge_high * 0x1B873593 + second_seed) & WORD
    return mix(mix(edge_low ^ first_seed) ^ place) >> 8


def threshold(rate: float) -> int:
    """Weights whose draw is below this are dropped."""
    return round(rate * LEVELS)


def gain(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


def factors(seed: Tensor, rate: float, weights: Tensor) -> Tensor:
    """What dropout multiplies `[edges, heads]` weights by."""
    edge = torch.arange(weights.shape[0], device=weights.device)[:, None]
    head = torch.arange(weights.shape[1], device=weights.device)
    kept = draw(seed[0], seed[1], edge & WORD, edge >> 32, head) >= threshold(rate)
    return kept.to(weights.dtype) * gain(rate)
