"""Each layer and encoding on a GPU, against the same module on the CPU in float64."""

import copy
from contextlib import nullcontext

import pytest
import torch
from cases import DEVICE
from torch import nn
from torch.testing import assert_close

import edgewise as ew

pytestmark = pytest.mark.gpu

SIZES, WIDTH, EDGE_WIDTH = [401, 7, 13], 24, 5


def create_graph():
    """Three items. The first has hubs in both directions."""
    generator = torch.Generator().manual_seed(0)
    parts = []
    for size in SIZES:
        endpoints = (torch.rand(2, 12 * size, generator=generator) ** 4 * size).long()
        parts.append(ew.Graph.from_edges(endpoints, size))
    return ew.Graph.batch(parts)


def call_on_nodes(layer, x, graph, features):
    return layer(x, graph)


def call_with_features(layer, x, graph, features):
    return layer(x, graph, features)


def call_on_sequences(layer, x, graph, features):
    return layer(x[:420].view(6, 70, WIDTH))


LAYERS = {
    "attention": (lambda: ew.nn.Attention(WIDTH, 3, edge_width=EDGE_WIDTH), call_with_features),
    "gat": (lambda: ew.nn.GAT(WIDTH, 10, edge_width=EDGE_WIDTH), call_with_features),
    "gatv2": (lambda: ew.nn.GATv2(WIDTH, 6, 5), call_on_nodes),
    "gcn": (lambda: ew.nn.GCN(WIDTH, 7), call_on_nodes),
    "sage": (lambda: ew.nn.GraphSAGE(WIDTH, 7), call_on_nodes),
    "gin": (lambda: ew.nn.GIN(nn.Linear(WIDTH, 7), train_eps=True), call_on_nodes),
    "pool": (lambda: ew.nn.AttentionPool(WIDTH, 2), call_on_nodes),
    "gps": (
        lambda: ew.nn.GPS(
            WIDTH, ew.nn.GCN(WIDTH, WIDTH), ew.nn.Attention(WIDTH, 3), activation="gelu"
        ),
        call_on_nodes,
    ),
    "transformer": (lambda: ew.nn.Transformer(WIDTH, 3, 2, causal=True), call_on_sequences),
    "memory": (
        lambda: ew.nn.RelationalMemory(WIDTH, 3, 8, 2, attention_mlp_layers=1),
        lambda layer, x, *_: layer(x[:420].view(84, 5, WIDTH))[0],
    ),
}


def compute_gradients(layer, call, device, dtype, context):
    """Return the result and the gradient of the input, in float64 on the CPU."""
    torch.manual_seed(1)
    graph = create_graph().to(device)
    x = torch.randn(sum(SIZES), WIDTH).to(device, dtype).requires_grad_()
    features = torch.randn(graph.num_edges, EDGE_WIDTH).to(device, dtype)
    with context:
        out = call(copy.deepcopy(layer).to(device, dtype), x, graph, features)
    (gradient,) = torch.autograd.grad(out, x, torch.randn(out.shape).to(out))
    return out.detach().cpu().double(), gradient.cpu().double()


@pytest.mark.parametrize("mode", ["float32", "bfloat16", "compiled"])
@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_the_cpu(name, mode):
    torch.manual_seed(0)
    layer, call = LAYERS[name][0](), LAYERS[name][1]
    with ew.backend("reference"):
        expected = compute_gradients(layer, call, "cpu", torch.float64, nullcontext())
    if mode == "compiled":
        torch.compiler.reset()
        call = torch.compile(call, fullgraph=True, backend="aot_eager")
    autocast = torch.autocast(torch.device(DEVICE).type, torch.bfloat16, mode == "bfloat16")
    actual = compute_gradients(layer, call, DEVICE, torch.float32, autocast)
    for result, exact in zip(actual, expected, strict=True):
        assert (result - exact).norm() < (0.05 if mode == "bfloat16" else 1e-5) * exact.norm()


@pytest.mark.filterwarnings("ignore:.*(TensorFloat32|CUDA Graph is empty)")
def test_replayed_code_follows_a_new_graph_of_the_same_size():
    def attend(x, graph):
        return ew.attention(x, x, x, graph)

    torch.compiler.reset()
    replayed = torch.compile(attend, mode="reduce-overhead", fullgraph=True)
    for power in 1, 4, 6, 1, 4:
        graph = ew.Graph.from_edges((torch.rand(2, 5000) ** power * 300).long().to(DEVICE), 300)
        x = torch.randn(300, 2, 8, device=DEVICE, requires_grad=True)
        out = replayed(x, graph)
        actual = out.clone(), *torch.autograd.grad(out.sum(), x)
        with ew.backend("reference"):
            out = attend(x.double(), graph).float()
        assert_close(actual, (out, *torch.autograd.grad(out.sum(), x)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "encode",
    [
        lambda graph: ew.nn.random_walk_encoding(graph, 4),
        ew.nn.degree_encoding,
        ew.nn.shortest_paths,
        ew.nn.positions,
    ],
)
def test_encoding_matches_the_cpu(encode):
    graph = create_graph()
    assert_close(encode(graph.to(DEVICE)), encode(graph).to(DEVICE))
