"""The first layer of a network on a table: a linear map of dense or sparse rows."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F

from edgewise.data.preparing import SPARSE_DENSITY
from edgewise.nn.mlp import dropped


class SparseRows(NamedTuple):
    """A matrix in compressed sparse row form."""

    offsets: Tensor
    positions: Tensor
    values: Tensor


def feature_rows(matrix: sparse.csr_array, device: torch.device) -> Tensor | SparseRows:
    """The matrix in whichever form `FeatureEncoder` multiplies faster."""
    if matrix.nnz > SPARSE_DENSITY * matrix.shape[0] * matrix.shape[1]:
        return torch.from_numpy(matrix.toarray()).to(device)
    parts = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64), matrix.data
    return SparseRows(*(torch.from_numpy(part).to(device) for part in parts))


class FeatureEncoder(nn.Module):
    """Dropout and a linear map. On sparse rows, both cost only as much as the filled cells."""

    def __init__(self, inputs: int, width: int, dropout: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(inputs, width)))
        self.bias = nn.Parameter(torch.zeros(width))
        self.dropout = dropout

    def forward(
        self, features: Float[Tensor, "nodes features"] | SparseRows
    ) -> Float[Tensor, "nodes width"]:
        if isinstance(features, Tensor):
            return torch.addmm(self.bias, dropped(features, self), self.weight)
        return self.bias + F.embedding_bag(
            features.positions,
            self.weight,
            features.offsets,
            mode="sum",
            per_sample_weights=dropped(features.values, self),
            include_last_offset=True,
        )
