"""The two-layer perceptron inside blocks and message passing."""

from typing import Any, Literal

from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import gelu, silu

from edgewise.nn import options
from edgewise.nn.projections import project
from edgewise.ops.feature_dropout import drop

Activation = Literal["relu", "gelu", "gelu_tanh", "swiglu"]


class MLP(nn.Module):
    """out = W₂ · dropout(activation(W₁ x)). SwiGLU (Shazeer 2020) gates with a third matrix.

    "gelu_tanh" is the approximation that GPT-2 was trained with.
    """

    def __init__(
        self,
        in_width: int,
        hidden: int,
        out_width: int,
        *,
        activation: Activation = "relu",
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        options.one_of(activation, "activation", Activation)
        self.activation, self.dropout = activation, dropout
        self.expand = nn.Linear(in_width, hidden)
        self.gate = nn.Linear(in_width, hidden) if activation == "swiglu" else None
        self.contract = nn.Linear(hidden, out_width)

    def forward(self, x: Float[Tensor, "*rows in_width"]) -> Float[Tensor, "*rows out_width"]:
        (hidden,) = project(x, self.expand)
        if self.gate is not None:
            hidden = hidden * silu(project(x, self.gate)[0])
        elif self.activation == "relu":
            hidden = hidden.relu()
        else:
            hidden = gelu(hidden, approximate="tanh" if self.activation == "gelu_tanh" else "none")
        return project(dropped(hidden, self), self.contract)[0]


def dropped(x: Tensor, layer: Any) -> Tensor:
    """Apply the layer's `dropout` while it trains."""
    return drop(x, layer.dropout) if layer.training and layer.dropout else x
