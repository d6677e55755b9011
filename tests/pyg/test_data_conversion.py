"""`Graph.from_pyg`."""

import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, HeteroData

from edgewise import Graph


def items():
    return [
        Data(x=torch.ones(3, 2), edge_index=torch.tensor([[2, 0, 2, 1], [1, 0, 1, 2]])),
        Data(x=torch.ones(2, 2), edge_index=torch.empty(2, 0, dtype=torch.long)),
        Data(x=torch.ones(4, 2), edge_index=torch.tensor([[1], [0]])),
        Data(x=torch.ones(0, 2), edge_index=torch.empty(2, 0, dtype=torch.long)),
    ]


def test_data_keeps_its_edges_and_trailing_isolated_nodes():
    for data in items():
        graph = Graph.from_pyg(data)
        assert torch.equal(graph.edge_index, data.edge_index)
        assert graph.sizes.tolist() == [len(data.x)]


@pytest.mark.parametrize("pack", [Batch.from_data_list, list, tuple])
def test_batch_items_become_sizes(pack):
    graph = Graph.from_pyg(pack(items()))
    assert graph.sizes.tolist() == [3, 2, 4, 0]
    assert graph.edge_index.tolist() == [[2, 0, 2, 1, 6], [1, 0, 1, 2, 5]]


def test_other_forms_of_data():
    assert Graph.from_pyg(Data(num_nodes=3)).num_edges == 0
    typed = Data(edge_index=EdgeIndex([[0, 1], [1, 2]]), num_nodes=3)
    assert Graph.from_pyg([Data(num_nodes=1), typed]).edge_index.tolist() == [[1, 2], [2, 3]]
    assert Graph.from_pyg(Data(num_nodes=3, batch=torch.tensor([0, 0, 1]))).sizes.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (HeteroData(), TypeError, "HeteroData"),
        ([torch.zeros(2, 1)], TypeError, "a list with Tensor"),
        ([Batch.from_data_list(items())], TypeError, "a list with DataBatch"),
        ([], ValueError, "at least one"),
        (Data(num_nodes=2, adj_t=torch.eye(2).to_sparse()), ValueError, "needs edge_index"),
        (Data(num_nodes=2, batch=torch.tensor([1, 0])), ValueError, "sorted"),
        ([Data(num_nodes=1, edge_index=torch.tensor([[1], [2]])), *items()], IndexError, "graph 0"),
    ],
)
def test_bad_data_is_refused(data, error, message):
    with pytest.raises(error, match=message):
        Graph.from_pyg(data)
