"""The graph layers against their formulas and as whole models. `tests/pyg` compares with PyG's."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cases import edges, listed
from torch import nn
from torch.testing import assert_close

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


@pytest.mark.parametrize(
    ("build_layer", "edge_shape"),
    [
        (lambda: ew.nn.GCN(WIDTH, WIDTH), (EDGES,)),
        (lambda: ew.nn.GraphSAGE(WIDTH, WIDTH), None),
        (lambda: ew.nn.GIN(nn.Tanh()), None),
        (lambda: ew.nn.GINE(nn.Tanh()), (EDGES, WIDTH)),
        (lambda: ew.nn.GAT(WIDTH, 5, 3, edge_width=2), (EDGES, 2)),
        (lambda: ew.nn.GATv2(WIDTH, 5, 3, edge_width=2), (EDGES, 2)),
    ],
    ids=["gcn", "sage", "gin", "gine", "gat", "gatv2"],
)
def test_permuting_nodes_permutes_the_output(build_layer, edge_shape, x):
    layer, permutation = randomised(build_layer()), torch.randperm(NODES)
    edge_inputs = [] if edge_shape is None else [torch.rand(edge_shape, dtype=torch.float64)]
    permuted_graph = ew.Graph.from_edges(permutation.argsort()[GRAPH.edge_index], NODES)
    actual = layer(x[permutation], permuted_graph, *edge_inputs)
    assert_close(actual, layer(x, GRAPH, *edge_inputs)[permutation])


def test_mpnn(x):
    layer, features = ew.nn.MPNN(WIDTH, edge_width=2).double(), torch.randn(2, 2).double()
    summed = torch.zeros_like(x)
    summed[0] = layer.message(x[0], x[3], features[0]) + layer.message(x[0], x[5], features[1])
    assert_close(layer(x, edges([[3, 0], [5, 0]], NODES), features), layer.update(x, summed))


def test_pooling(x):
    graph, parts = ew.Graph.complete([9, 0, 4]), (x[:9], x[9:])
    for reduce, plain in {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}.items():
        first, last = (plain(part, 0) for part in parts)
        assert_close(ew.nn.pool(x, graph, reduce), torch.stack([first, 0 * first, last]))
    layer = randomised(ew.nn.AttentionPool(WIDTH, 3))
    weights = ((layer.key(x[9:]).view(4, 3, 5) * layer.query).sum(-1) / 5**0.5).softmax(0)
    expected = (weights[..., None] * layer.value(x[9:]).view(4, 3, 5)).sum(0).flatten()
    assert_close(layer(x, graph)[1:], torch.stack([0 * expected, expected]))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = ew.nn.GAT(WIDTH, 5, 3), ew.nn.GCN(WIDTH, WIDTH)
        self.gps = ew.nn.GPS(WIDTH, ew.nn.GIN(nn.Identity()), ew.nn.Attention(WIDTH, 3))
        self.readout = ew.nn.AttentionPool(WIDTH, 3)

    def forward(self, x, graph):
        return self.readout(self.gps(self.second(self.first(x, graph), graph), graph), graph)


def test_items_of_a_batch_do_not_affect_each_other(x):
    model, parts = Model().double(), [listed(9, 9, 20), listed(4, 4, 7)]
    alone = torch.cat(
        [model(rows, graph) for rows, graph in zip(x.split([9, 4]), parts, strict=True)]
    )
    assert_close(model(x, ew.Graph.batch(parts)), alone)


def test_attention_is_recorded_from_any_model_and_only_while_asked(x):
    model = Model().double()
    with ew.nn.record_attention(model) as records:
        out = model(x, GRAPH)
    assert_close(model(x, GRAPH), out)
    assert list(records) == ["first", "gps.global_", "readout"]
    for [(graph, weights)] in records.values():
        assert_close(ew.reduce_edges(weights, graph), torch.ones(graph.num_targets, 3).double())


def test_a_model_that_derives_graphs_compiles_as_one_graph(x):
    model = Model().double()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    graph = ew.Graph.batch([listed(9, 9, 20), edges([[0, 0], [1, 2]], 4)])
    outputs = compiled(x, graph), model(x, graph)
    assert_close(*((y, torch.autograd.grad(y.sum(), model.first.bias)) for y in outputs))


def test_a_transformer_compiles_as_one_graph():
    model, x = ew.nn.Transformer(12, 2, 1, causal=True, rotary=True), torch.randn(2, 50, 12)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_model_learns(backend, autocast):
    torch.manual_seed(0)
    graph = ew.Graph.batch([listed(5, 5, 9, seed) for seed in range(6)])
    model, x, target = Model(), torch.randn(30, WIDTH), torch.randn(6)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        with ew.backend(backend), torch.autocast("cpu", enabled=autocast):
            loss = (model(x, graph)[:, 0] - target).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    assert loss < 0.05 * target.var()


def test_shape_annotations_hold():
    """Runs the layers' other tests with jaxtyping checking every annotated call."""
    chosen = "permuting or mpnn or pooling or items or cross or decoding or rotary"
    plugins = ["-p", "enforce_annotations", "-p", "no:cacheprovider"]
    files = [__file__, Path(__file__).with_name("test_transformer.py")]
    command = [sys.executable, "-m", "pytest", "-q", *plugins, "-k", chosen, *files]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
