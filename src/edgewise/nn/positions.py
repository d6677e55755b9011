"""Positions along sequences, and their encodings: sinusoidal, learned and rotary."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from edgewise.graph import Graph, packing_of, remember

BASE = 10_000.0


def positions(graph: Graph) -> Int[Tensor, " targets"]:
    """Each target's position in its item. With more sources than targets, targets come last.

    >>> positions(Graph.complete([2, 1], source_sizes=[2, 5]))
    tensor([0, 1, 4])
    """
    packing = packing_of(graph)
    sizes, count = packing.target_sizes, packing.num_targets
    shifts = (packing.source_sizes - sizes.cumsum(0)).repeat_interleave(sizes, output_size=count)
    return torch.arange(count, device=graph.device) + shifts


def _angles(at: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    # In float32 the angle at position 100,000 is off by a hundredth. Apple GPUs have no float64.
    precise = torch.float32 if at.is_mps else torch.float64
    rates = BASE ** (-torch.arange(0, width, 2, dtype=precise, device=at.device) / width)
    return (
        (at[..., None] * rates)
        .remainder(2 * torch.pi)
        .to(torch.promote_types(dtype, torch.float32))
    )


def sinusoidal_encoding(
    at: Int[Tensor, "*rows"], width: int, *, dtype: torch.dtype = torch.float32
) -> Float[Tensor, "*rows width"]:
    """Columns 2c and 2c + 1 are the sine and cosine of p / 10000^(2c/width) (Vaswani 2017)."""
    angles = _angles(at, width, dtype)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)[..., :width].to(dtype)


class LearnedEncoding(nn.Module):
    """One trained vector for each position below `length`."""

    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.02 * torch.randn(length, width))

    def forward(self, at: Int[Tensor, "*rows"]) -> Float[Tensor, "*rows width"]:
        length = self.weight.shape[0]
        if at.is_cpu and at.numel() and not torch.compiler.is_compiling() and at.max() >= length:
            raise IndexError(f"position {int(at.max())} is past this encoding's length of {length}")
        return nn.functional.embedding(at, self.weight)


def rotary_encoding(
    x: Float[Tensor, "rows heads width"], at: Int[Tensor, " rows"]
) -> Float[Tensor, "rows heads width"]:
    """Turn columns c and c + width/2 by the angle p / 10000^(2c/width) (Su 2021).

    The dot product of a query and a key turned this way depends on their distance alone.
    """
    return _turn(x, *_turns(at, x.shape[-1], x.dtype))


def rotate_by_position(x: Tensor, graph: Graph) -> Tensor:
    """`rotary_encoding` at the targets' positions, whose angles the graph keeps for all layers."""
    width, dtype = x.shape[-1], x.dtype
    turns = remember(
        graph, f"turns {width} {dtype}", lambda: _turns(positions(graph), width, dtype)
    )
    return _turn(x, *turns)


def _turns(at: Tensor, width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if width % 2:
        raise ValueError(f"rotary encoding needs heads of even width, got {width}")
    angles = _angles(at, width, dtype)[:, None]
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def _turn(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), signed_sin)
