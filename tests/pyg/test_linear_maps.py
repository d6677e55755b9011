"""Converted layers whose linear maps run on our kernels."""

import copy

import pytest
import torch
from cases import listed
from torch import nn
from torch.testing import assert_close
from torch_geometric import nn as pyg

import edgewise as ew

pytestmark = pytest.mark.usefixtures("on_few_rows")


def differentiate(out, inputs):
    total = out.sin().sum()
    plain = torch.autograd.grad(total, inputs, retain_graph=True)
    first = torch.autograd.grad(total, inputs, create_graph=True)
    return out, plain, first, torch.autograd.grad(sum(g.square().sum() for g in first), inputs)


@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: pyg.GATConv(5, 7, heads=3, edge_dim=2),
        lambda: pyg.GATv2Conv(5, 7, heads=3, edge_dim=2),
        lambda: pyg.TransformerConv(5, 7, heads=3, edge_dim=2),
        lambda: pyg.GINEConv(
            nn.Sequential(nn.Linear(5, 7), nn.ReLU(inplace=True), nn.Linear(7, 5)), edge_dim=2
        ),
        lambda: pyg.SAGEConv(5, 7),
        lambda: pyg.GCNConv(5, 3),
    ],
)
def test_layers_on_many_rows_agree_with_pyg(build, backend):
    torch.manual_seed(0)
    theirs = build().double()
    ours, edge_index = ew.from_pyg(copy.deepcopy(theirs)), listed(13, 13, 43).edge_index
    x = torch.randn(13, 5, dtype=torch.float64, requires_grad=True)
    features = [torch.randn(43, 2, dtype=torch.float64, requires_grad=True)]
    features *= not isinstance(theirs, pyg.SAGEConv | pyg.GCNConv)
    with ew.backend(backend):
        results = [
            differentiate(layer(x, edge_index, *features), [x, *features, *layer.parameters()])
            for layer in (ours, theirs)
        ]
    assert_close(*results)
