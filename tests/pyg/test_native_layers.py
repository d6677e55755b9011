"""The native layers and encodings compute what PyG's do."""

import networkx as nx
import pytest
import torch
from cases import listed
from numpy.testing import assert_allclose
from torch import nn
from torch.testing import assert_close
from torch_geometric import nn as pyg
from torch_geometric.data import Data
from torch_geometric.transforms import AddLaplacianEigenvectorPE, AddRandomWalkPE

import edgewise as ew

NODES, EDGES, WIDTH = 13, 47, 15
GRAPH = listed(NODES, NODES, EDGES)


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(NODES, WIDTH, dtype=torch.float64)


def randomised(layer):
    for parameter in layer.double().parameters():
        nn.init.normal_(parameter, std=0.4)
    return layer


def assert_same_function(ours, theirs, names, x, *extras):
    """`names` maps our parameters to PyG's, or to a tensor."""
    state, shapes = theirs.state_dict(), ours.double().state_dict()
    given = {key: state[name] if isinstance(name, str) else name for key, name in names.items()}
    ours.load_state_dict({key: value.reshape(shapes[key].shape) for key, value in given.items()})
    assert_close(ours(x, GRAPH, *extras), theirs(x, GRAPH.edge_index, *extras))


@pytest.mark.parametrize("width", [7, WIDTH])
def test_gcn_and_sage(width, x):
    for weight in None, torch.rand(EDGES).double():
        layers = ew.nn.GCN(WIDTH, width), randomised(pyg.GCNConv(WIDTH, width))
        assert_same_function(*layers, {"weight": "lin.weight", "bias": "bias"}, x, weight)
    names = {
        "own.weight": "lin_r.weight",
        "own.bias": "lin_l.bias",
        "neighbours.weight": "lin_l.weight",
    }
    for reduce in "mean", "max":
        theirs = randomised(pyg.SAGEConv(WIDTH, width, reduce))
        assert_same_function(ew.nn.GraphSAGE(WIDTH, width, reduce=reduce), theirs, names, x)


def test_gin_and_gine(x):
    theirs = randomised(pyg.GINConv(nn.Tanh(), train_eps=True))
    assert_same_function(ew.nn.GIN(nn.Tanh(), train_eps=True), theirs, {"eps": "eps"}, x)
    features = torch.randn(EDGES, WIDTH).double()
    assert_same_function(ew.nn.GINE(nn.Tanh()), pyg.GINEConv(nn.Tanh()), {}, x, features)


def test_gat_and_gatv2(x):
    features = torch.randn(EDGES, 2).double()
    theirs = randomised(pyg.GATConv(WIDTH, 5, 3, edge_dim=2))
    folded = (theirs.lin_edge.weight.view(3, 5, 2) * theirs.att_edge.view(3, 5, 1)).sum(1)
    names = {"value.weight": "lin.weight", "query_vectors": "att_dst", "key_vectors": "att_src"}
    names |= {"edge_key.weight": folded, "bias": "bias"}
    assert_same_function(ew.nn.GAT(WIDTH, 5, 3, edge_width=2), theirs, names, x, features)
    theirs = randomised(pyg.GATv2Conv(WIDTH, 5, 3, edge_dim=2, bias=False))
    names = {"value.weight": "lin_l.weight", "query.weight": "lin_r.weight", "score_weight": "att"}
    names |= {"edge_key.weight": "lin_edge.weight", "bias": torch.zeros(15)}
    assert_same_function(ew.nn.GATv2(WIDTH, 5, 3, edge_width=2), theirs, names, x, features)


def test_encodings():
    graph = ew.Graph.from_networkx(nx.gnm_random_graph(23, 70, seed=1))
    data = Data(edge_index=graph.edge_index, num_nodes=23)
    actual = ew.nn.random_walk_encoding(graph, 9, dtype=torch.float64)
    assert_allclose(actual, AddRandomWalkPE(9, "out")(data).out, atol=1e-6)
    actual = ew.nn.laplacian_encoding(graph, 4, dtype=torch.float64)
    expected = AddLaplacianEigenvectorPE(4, "out", is_undirected=True)(data).out
    assert_allclose(actual.abs(), expected.abs(), atol=1e-5)
