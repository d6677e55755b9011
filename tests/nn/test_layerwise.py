"""Layers on blocks, and inference layer by layer."""

import pytest
import torch
from cases import listed
from torch import nn
from torch.testing import assert_close

import edgewise as ew
from edgewise.nn.layerwise import Sweep

NODES, EDGES, WIDTH = 41, 150, 15
GRAPH = listed(NODES, NODES, EDGES).to("cpu")
LAYERS = {
    "gcn": lambda: ew.nn.GCN(WIDTH, WIDTH),
    "sage": lambda: ew.nn.GraphSAGE(WIDTH, WIDTH, reduce="sum"),
    "gin": lambda: ew.nn.GIN(nn.Identity()),
    "gat": lambda: ew.nn.GAT(WIDTH, 5, 3, dropout=0.5),
    "gat with edges": lambda: ew.nn.GAT(WIDTH, 5, 3, edge_width=2),
    "gatv2 with edges": lambda: ew.nn.GATv2(WIDTH, 5, 3, edge_width=2),
    "mpnn with edges": lambda: ew.nn.MPNN(WIDTH, edge_width=2),
    "transformer with edges": lambda: ew.nn.TransformerBlock(WIDTH, 3, edge_width=2),
}


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(NODES, WIDTH, dtype=torch.float64)


@pytest.mark.parametrize("name", LAYERS)
def test_chunks_give_the_whole_graphs_result(name, x, tmp_path):
    assert GRAPH.without_self_loops().num_edges < EDGES
    layers = nn.ModuleList(LAYERS[name]() for _ in range(3)).double()
    features = torch.randn(EDGES, 2).double() if "edges" in name else None
    whole = x
    for layer in layers.eval():
        whole = layer(whole, GRAPH, *([] if features is None else [features]))
    layers.train()
    for nodes, memory in (None, 0), ([30, 2], 0), ([5], 10**6), ([], 10**6):
        options = {"nodes": nodes, "memory": memory, "folder": tmp_path, "chunk_size": 17}
        found = ew.infer_by_layers(layers, x.numpy(), GRAPH, edge_features=features, **options)
        assert_close(found, whole if nodes is None else whole[nodes])
    assert layers[0].training and not found.requires_grad and not list(tmp_path.iterdir())


def test_only_what_is_needed_runs_in_chunks_of_bounded_size():
    path, seen = ew.Graph.from_edges([[*range(99)], [*range(1, 100)]], 100), []

    def layer(x, block, source):
        seen.append(block.nodes[: len(x)].tolist())
        return x

    ew.infer_by_layers([layer] * 3, torch.ones(100, 1), path, nodes=[50], chunk_size=4)
    assert seen == [[48, 49], [50], [49, 50], [50]]


def test_gcn_with_weights_needs_the_whole_graphs_degrees(x):
    layer, weight = ew.nn.GCN(WIDTH, WIDTH).double(), torch.rand(EDGES).double()
    degrees = layer.degrees(GRAPH, weight)

    def weighted(x, block, weight, source):
        return layer(x, block, weight, source=source, degrees=degrees[block.nodes])

    found = ew.infer_by_layers([weighted], x, GRAPH, edge_features=weight, chunk_size=9)
    assert_close(found, layer(x, GRAPH, weight))
    with pytest.raises(ValueError, match="pass degrees="):
        ew.infer_by_layers([layer], x, GRAPH, edge_features=weight)


@pytest.mark.parametrize("name", ["gcn", "sage", "gin", "gat", "mpnn with edges"])
def test_a_sample_of_identical_neighbours_stands_for_them_all(name, x):
    star = ew.Graph.from_edges([[*range(1, NODES)], [0] * (NODES - 1)], NODES)
    x[1:], layer = x[1].clone(), LAYERS[name]().double().eval()
    features = [torch.ones(NODES - 1, 2).double()] if "edges" in name else []
    (block,) = ew.NeighbourSampler(star).sample([0], [3], seed=0).blocks
    found = layer(x[:1], block, *(f[block.edges] for f in features), source=x[block.nodes])
    assert_close(found, layer(x, star, *features)[:1], rtol=1e-5, atol=1e-5)


def test_gradients_carried_back_in_chunks(x):
    layer = LAYERS["gcn"]().double()
    hops = [lambda x, block: layer(x[: block.num_targets], block, source=x).tanh()] * 2
    sweep = Sweep(ew.NeighbourSampler(GRAPH), torch.device("cpu"), chunk_size=11, memory=0)
    reach = sweep.reach(torch.tensor([3]).numpy(), 2)
    rows = sweep.trace(lambda nodes: x[nodes], hops, reach)
    found = sweep.gradient(rows, hops, reach, torch.ones(1, WIDTH).double())
    whole = layer(layer(x.requires_grad_(), GRAPH).tanh(), GRAPH).tanh()
    assert_close(found.rows(reach[0]), torch.autograd.grad(whole[3].sum(), x)[0][reach[0]])


def test_layers_that_read_every_node_are_refused(x):
    layer = ew.nn.GPS(WIDTH, LAYERS["gcn"](), ew.nn.Attention(WIDTH, 3))
    with pytest.raises(ValueError, match="all nodes at once"):
        ew.infer_by_layers([layer], x, GRAPH)
    with pytest.raises(ValueError, match="GraphMemory attends to all nodes"):
        ew.infer_by_layers([ew.nn.GraphMemory(WIDTH, 2, 3)], x, GRAPH)


def test_layers_may_come_from_an_iterator(x):
    layer = LAYERS["gcn"]().double()
    assert_close(ew.infer_by_layers(iter([layer]), x, GRAPH), layer(x, GRAPH))
    with pytest.raises(ValueError, match=r"^x must be \[nodes"):
        ew.infer_by_layers([layer], x[1:], GRAPH)
