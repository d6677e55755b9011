"""How a target scores one of its sources."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True)
class Dot:
    """s = scale · qᵢ · (kⱼ + edge_keyₑ), as in the Transformer; `scale` defaults to width^−½."""

    scale: float | None = None

    def scale_for(self, key_width: int) -> float:
        return max(key_width, 1) ** -0.5 if self.scale is None else self.scale


@dataclass(frozen=True, eq=False)
class Additive:
    """s = weight · leaky_relu(qᵢ + kⱼ + edge_keyₑ): GATv2, and GAT when the key width is 1."""

    weight: Float[Tensor, "heads key_width"]
    negative_slope: float = 0.2


Score = Dot | Additive
