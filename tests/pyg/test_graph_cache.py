"""How often a converted model compares `edge_index` with its copy on a GPU, which is a wait."""

import copy
import gc

import pytest
import torch
from cases import DEVICE
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.nn import GraphSAGE

import edgewise as ew
from edgewise.pyg import graphs


@pytest.fixture
def comparisons(monkeypatch):
    """Treat CPU tensors like a GPU's, and collect one element for each comparison."""
    calls, compare = [], graphs._same
    if DEVICE == "cpu":
        monkeypatch.setattr(graphs, "_waits_for_device", lambda tensor: True)
    monkeypatch.setattr(graphs, "_same", lambda *pair: calls.append(1) or compare(*pair))
    return calls


def create_case():
    torch.manual_seed(0)
    original = GraphSAGE(5, 7, num_layers=3).to(DEVICE)
    x, edge_index = torch.randn(11, 5).to(DEVICE), torch.randint(11, (2, 40)).to(DEVICE)
    return original, ew.from_pyg(copy.deepcopy(original)), x, edge_index


def test_a_forward_pass_compares_once(comparisons):
    _, model, x, edge_index = create_case()
    for _ in range(4):
        model(x, edge_index)
    assert len(comparisons) == 3


@pytest.mark.usefixtures("comparisons")
@pytest.mark.parametrize("is_whole_model", [False, True])
def test_an_untracked_write_between_calls_is_seen(is_whole_model):
    original, model, x, edge_index = create_case()
    for module in original, model:
        module.convs[2] = module.convs[1]
    model(x, edge_index)
    edge_index.data[0] = 3
    if not is_whole_model:
        original, model = original.convs[0], model.convs[0]
    assert_close(model(x, edge_index), original(x, edge_index))


@pytest.mark.usefixtures("comparisons")
@pytest.mark.parametrize("wrap", [torch.clone, EdgeIndex])
@pytest.mark.parametrize("is_inference", [False, True])
def test_a_write_between_layers_is_seen(is_inference, wrap):
    *models, x, edge_index = create_case()
    results = []
    for model in models:
        with torch.inference_mode(is_inference):
            edges = wrap(edge_index.clone())

            def overwrite(*_, edges=edges):
                edges.copy_(edge_index.flip(0))

            model.convs[1].register_forward_pre_hook(overwrite)
            results.append(model(x, edges))
    assert_close(*results)


def test_a_failed_call_ends_its_forward_pass(comparisons):
    _, model, x, edge_index = create_case()
    with pytest.raises(RuntimeError):
        model(x[:, :2], edge_index)
    for _ in range(2):
        model.convs[0](x, edge_index)
    assert len(comparisons) == 2


@pytest.mark.usefixtures("comparisons")
def test_an_entry_goes_with_its_tensor():
    _, model, x, edge_index = create_case()
    model(x, edge_index)
    gc.collect()
    entry_count = len(graphs._prepared)
    del edge_index
    gc.collect()
    assert len(graphs._prepared) == entry_count - 1
