"""Joshi's claims in "Transformers are Graph Neural Networks", to float64 precision."""

import pytest
import torch
from cases import listed
from torch.testing import assert_close

import edgewise as ew

NODES, HEADS, WIDTH = 11, 3, 15
EXACT = {"rtol": 0, "atol": 1e-12}


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(NODES, WIDTH, dtype=torch.float64)


def heads(rows):
    return rows.unflatten(-1, (HEADS, -1))


def test_message_passing_on_the_complete_graph_is_the_transformer_layer(x):
    block = ew.nn.TransformerBlock(WIDTH, HEADS, norm="joshi", scale=1.0).double()
    maps = block.attention

    def score_and_value(target, source):
        score = (heads(maps.query(target)) * heads(maps.key(source))).sum(-1, keepdim=True)
        return torch.cat([score, heads(maps.value(source))], dim=-1)

    def weighted_sum(messages, graph):
        return ew.reduce_edges(ew.softmax(messages[..., :1], graph) * messages[..., 1:], graph)

    def update(node, message):
        return block.mlp(block.attention_norm(node + maps.output(message.flatten(1))))

    every_pair = ew.Graph.from_edges(torch.ones(NODES, NODES).nonzero().T, NODES)
    passed = ew.nn.MessagePassing(score_and_value, update, reduce=weighted_sum)(x, every_pair)
    with ew.backend("dense"):
        assert_close(passed, block(x, ew.Graph.complete(NODES)), **EXACT)


def test_graph_attention_is_attention_masked_by_the_adjacency_matrix(x):
    adjacency = (torch.rand(NODES, NODES) < 0.3).fill_diagonal_(True)
    layer = ew.nn.Attention(WIDTH, HEADS).double()
    projected = (
        heads(linear(x)).transpose(0, 1) for linear in (layer.query, layer.key, layer.value)
    )
    masked = torch.nn.functional.scaled_dot_product_attention(*projected, attn_mask=adjacency)
    found = layer(x, ew.Graph.from_edges(adjacency.T.nonzero().T, NODES))
    assert_close(found, layer.output(masked.transpose(0, 1).flatten(1)), **EXACT)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ew.nn.TransformerBlock(WIDTH, HEADS),
        lambda: ew.nn.GAT(WIDTH, 5, HEADS),
        lambda: ew.nn.MPNN(WIDTH),
        lambda: ew.nn.GPS(WIDTH, ew.nn.GCN(WIDTH, WIDTH), ew.nn.Attention(WIDTH, HEADS)),
    ],
)
def test_relabelling_nodes_only_permutes_the_output_until_positions_are_added(make, x):
    layer, graph, order = make().double(), listed(NODES, NODES, 37), torch.randperm(NODES)
    relabelled = ew.Graph.from_edges(order.argsort()[graph.edge_index], NODES)
    assert_close(layer(x[order], relabelled), layer(x, graph)[order], **EXACT)
    where = ew.nn.sinusoidal_encoding(ew.nn.positions(graph), WIDTH, dtype=torch.float64)
    assert (layer(x[order] + where, relabelled) - layer(x + where, graph)[order]).abs().max() > 0.01
