"""How many edges each node has."""

import numpy as np
import torch
from jaxtyping import Float, Real
from torch import Tensor

from edgewise.graph import Graph, by_source, by_target
from edgewise.nn.structural import arrays


def degree_encoding(
    graph: Graph,
    *,
    weight: Real[Tensor, " edges"] | None = None,
    dtype: torch.dtype = torch.float32,
) -> Float[Tensor, "nodes 2"]:
    """log(1 + d) for each node's in-degree and out-degree d, which keeps hubs in a usable range.

    With `weight`, a degree is a sum of weights. Repeats all count, and a loop counts once each way.

    >>> degree_encoding(Graph.from_edges(torch.tensor([[0, 0], [1, 2]]), 3)).expm1().round()
    tensor([[0., 2.],
            [1., 0.],
            [1., 0.]])
    """
    nodes = arrays.item_bounds(graph)[-1]
    arrays.float_type(dtype)
    degrees = np.empty((nodes, 2))
    if weight is None:
        for column, side in enumerate((by_target, by_source)):
            offsets = side(graph).offsets.numpy(force=True)
            degrees[:, column] = offsets[1:] - offsets[:-1]
    else:
        values = arrays.edge_weights(graph, weight)
        for column, end in enumerate(graph.edge_index.numpy(force=True)[::-1]):
            degrees[:, column] = np.bincount(end, values, nodes)
    return arrays.result(np.log1p(degrees, out=degrees), graph, dtype)
