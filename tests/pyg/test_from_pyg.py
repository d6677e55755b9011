"""Converted layers behave as PyG's own do."""

import copy
import gc
import pickle
from functools import partial

import pytest
import torch
import torch_geometric as geometric
from cases import listed
from torch import nn
from torch.testing import assert_close
from torch_geometric import nn as pyg

import edgewise as ew
from edgewise.pyg import graphs

NODES, TARGETS, EDGES, IN, EDGE = 13, 9, 61, 6, 2
GAT, GATv2, Transformer = (
    partial(layer, out_channels=5, heads=3)
    for layer in (pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv)
)
GCN, SAGE = (partial(layer, out_channels=7) for layer in (pyg.GCNConv, pyg.SAGEConv))


def GIN(width, kind=pyg.GINConv, **options):
    return kind(nn.Linear(width, 4), **options)


GINE = partial(GIN, kind=pyg.GINEConv)


@pytest.fixture(autouse=True)
def float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def random_edges():
    """With loops, repeats and nodes that nothing points to."""
    return torch.cat([listed(NODES, TARGETS, EDGES - 2).edge_index, torch.full((2, 2), 3)], dim=1)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def pair(original):
    """A layer with no parameter left at zero, and a converted copy."""
    for parameter in original.parameters():
        if not isinstance(parameter, nn.UninitializedParameter):
            nn.init.normal_(parameter, std=0.5)
    return original, ew.from_pyg(copy.deepcopy(original))


def assert_alike(original, converted, *args, **kwargs):
    given = torch.utils._pytree.tree_leaves((args, kwargs))
    inputs = [x for x in given if isinstance(x, torch.Tensor) and x.requires_grad]
    results = []
    for layer in (original, converted):
        torch.manual_seed(1)
        out = layer(*args, **kwargs).mul_(2)  # in place, as an activation might be
        wanted = [*inputs, *layer.parameters()]
        gradients = torch.autograd.grad(out.sin().sum(), wanted, materialize_grads=True)
        results.append((out, gradients, layer.state_dict()))
    assert_close(*results, rtol=1e-9, atol=1e-9)


GAT_OPTIONS = [
    {},
    {"concat": False, "negative_slope": 0.4, "residual": True},
    {"bias": False, "add_self_loops": False},
    {"edge_dim": EDGE},
    {"edge_dim": EDGE, "add_self_loops": False},
    *({"edge_dim": EDGE, "fill_value": f} for f in ("add", "max", 0.5, torch.tensor([1.0, 2.0]))),
]
CASES = [
    *((layer, options) for layer in (GAT, GATv2) for options in GAT_OPTIONS),
    (GATv2, {"share_weights": True}),
    (Transformer, {}),
    (Transformer, {"concat": False, "beta": True, "edge_dim": EDGE}),
    (Transformer, {"root_weight": False, "bias": False}),
    *((SAGE, {"aggr": name}) for name in ("mean", "sum", "max", "min")),
    (SAGE, {"project": True, "bias": False, "root_weight": False}),
    (SAGE, {"out_channels": 2}),
    (GIN, {}),
    (GIN, {"eps": 0.3, "train_eps": True, "aggr": "max"}),
    (GINE, {"edge_dim": EDGE, "train_eps": True}),
    (GINE, {"edge_dim": EDGE, "aggr": "mean"}),
]


@pytest.mark.parametrize("bipartite", [False, True])
@pytest.mark.parametrize(("make", "options"), CASES)
def test_options(make, options, bipartite):
    x = leaf(NODES, IN).relu().detach().requires_grad_()  # zeros tie for the extremes
    attributes = [leaf(EDGES, EDGE)] if "edge_dim" in options else []
    x = (x, leaf(TARGETS, IN)) if bipartite else x
    assert_alike(*pair(make(IN, **options)), x, random_edges(), *attributes)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"improved": True, "bias": False},
        {"add_self_loops": False},
        {"normalize": False, "aggr": "mean"},
        {"flow": "target_to_source"},
    ],
)
def test_gcn(options, weighted):
    edge_index = random_edges().unique(dim=1)  # PyG gives each of two loops the whole gradient
    if not options.get("add_self_loops", True):  # and NaN to a node with no edge
        edge_index = torch.cat([edge_index, torch.arange(NODES).expand(2, -1)], dim=1)
    weight = torch.rand(edge_index.shape[1], requires_grad=True) if weighted else None
    assert_alike(*pair(GCN(IN, **options)), leaf(NODES, IN), edge_index, weight)


@pytest.mark.parametrize("make", [GAT, GATv2, Transformer, GCN, SAGE, GIN])
def test_no_edges_other_index_types_and_dropout_off(make):
    attends = make in (GAT, GATv2, Transformer)
    layers = [layer.eval() for layer in pair(make(IN, **{"dropout": 0.5} if attends else {}))]
    typed = geometric.EdgeIndex(random_edges(), sparse_size=(NODES, NODES))
    for edge_index in torch.empty(2, 0, dtype=torch.int64), typed:
        assert_alike(*layers, leaf(NODES, IN), edge_index)
    if attends:
        x = leaf(NODES, IN)
        assert not torch.allclose(layers[1](x, typed), layers[1].train()(x, typed))


@pytest.mark.parametrize("make", [GAT, SAGE, GIN])
def test_targets_without_features(make):
    assert_alike(*pair(make(IN)), (leaf(NODES, IN), None), random_edges(), size=(NODES, TARGETS))


@pytest.mark.parametrize("make", [GAT, GATv2, Transformer, SAGE])
def test_lazy_layers_with_two_widths(make):
    assert_alike(*pair(make((-1, -1))), (leaf(NODES, IN), leaf(TARGETS, 4)), random_edges())


@pytest.mark.parametrize("make", [Transformer, SAGE, GIN])
def test_reversed_flow(make):
    assert_alike(*pair(make(IN, flow="target_to_source")), leaf(NODES, IN), random_edges())


@pytest.mark.parametrize("norm", ["batch_norm", "layer_norm", None])
@pytest.mark.parametrize("batch", [None, torch.tensor([0] * 9 + [2] * 4)])
def test_gps(norm, batch):
    layers = pair(pyg.GPSConv(15, GINE(15, edge_dim=EDGE), heads=3, norm=norm))
    for layer in layers:
        layer.conv.nn = nn.Identity()
    assert_alike(*layers, leaf(NODES, 15), random_edges(), batch, edge_attr=leaf(EDGES, EDGE))


@pytest.mark.parametrize("make", [partial(pyg.GINConv, aggr="max"), pyg.GINEConv])
def test_an_in_place_residual(make):
    x, edge_index = leaf(NODES, IN), random_edges()
    attributes = [leaf(EDGES, IN)] if make is pyg.GINEConv else []
    gradients = []
    for layer in pair(make(nn.Identity())):
        h = x * 2
        h += layer(h, edge_index, *attributes)
        gradients.append(torch.autograd.grad(h.sum(), x))
    assert_close(*gradients)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("make", [GAT, GATv2, Transformer, GCN, SAGE])
def test_autocast_gives_pygs_types(make, bias):
    x, edge_index = torch.randn(NODES, 9).float(), random_edges()
    with torch.autocast("cpu"):
        outputs = [layer.float()(x, edge_index) for layer in pair(make(9, bias=bias))]
    assert_close(*outputs, rtol=0.1, atol=0.2)


def test_a_converted_class_builds_working_layers():
    built = type(ew.from_pyg(GAT(IN)))(IN, 5, 3)
    assert built(leaf(NODES, IN), random_edges()).shape == (NODES, 15)


def two_layers():
    return pyg.Sequential("x, edges", [(GAT(IN), "x, edges -> x"), (GCN(15), "x, edges -> x")])


def test_a_model_keeps_its_identity_parameters_and_checkpoints():
    model = two_layers()
    original, parameters = copy.deepcopy(model), list(model.parameters())
    assert ew.from_pyg(ew.from_pyg(model)) is model
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert repr(model) == repr(original)
    original.load_state_dict(model.state_dict())
    model.load_state_dict(original.state_dict())
    for form in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        with ew.nn.record_attention(form) as records:
            assert_alike(original, form, leaf(NODES, IN), random_edges())
        assert list(records) == ["module_0"]


def test_recorded_weights_are_pygs():
    original, converted = pair(GAT(IN))
    x, edge_index = leaf(NODES, IN), random_edges()
    with ew.nn.record_attention(converted) as records:
        converted(x, edge_index)
    [[(graph, weights)]] = records.values()
    assert_close(
        (graph.edge_index, weights), original(x, edge_index, return_attention_weights=True)[1]
    )


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler's own, at graph breaks
def test_compiles_and_takes_func_grad():
    original, converted = pair(two_layers())
    x, edge_index = leaf(NODES, IN), random_edges()
    assert_close(
        torch.compile(converted, backend="aot_eager")(x, edge_index), original(x, edge_index)
    )
    gradients = [
        torch.func.grad(lambda x, edges, model=model: model(x, edges).sin().sum())(
            x, random_edges()
        )
        for model in (original, converted)
    ]
    assert_close(*gradients)


def test_preparation_is_shared_never_stale_and_freed(monkeypatch):
    built, build = [], ew.Graph.from_edges
    layers, x, edge_index = pair(two_layers()), leaf(NODES, IN), random_edges()
    monkeypatch.setattr(ew.Graph, "from_edges", lambda *given: built.append(1) or build(*given))
    with torch.inference_mode():
        layers[1](x, edge_index)
    assert_alike(*layers, x, edge_index)
    assert len(built) == 1
    edge_index.numpy()[1, 0] = NODES - 1
    assert_alike(*layers, x, edge_index)
    assert len(built) == 2
    gc.collect()
    held = len(graphs._prepared)
    del edge_index
    gc.collect()
    assert len(graphs._prepared) == held - 1


def test_cached_keeps_the_first_graph_until_reset():
    layers, x = pair(GCN(IN, cached=True)), leaf(NODES, IN)
    first = layers[1](x, random_edges())
    layers[0](x, random_edges())
    assert_close(layers[1](x, random_edges()[:, :5]), first)
    assert_alike(*layers, x, random_edges()[:, :5])
    for layer in layers:
        torch.manual_seed(0)
        layer.reset_parameters()
    assert_alike(*layers, x, random_edges()[:, :5])


def test_layers_we_cannot_reproduce_are_named_in_one_warning():
    class Doubled(pyg.GCNConv):
        def message(self, x_j, edge_weight):
            return 2 * super().message(x_j, edge_weight)

    layers = nn.ModuleDict({"a": Doubled(IN, 7), "b": SAGE(IN, aggr="std"), "c": GCN(IN)})
    with pytest.warns(UserWarning, match=r"a \(Doubled\).*subclass.*b \(SAGEConv\).*Std") as said:
        original, converted = pair(layers)
    assert len(said) == 1
    for name in layers:
        assert_alike(original[name], converted[name], leaf(NODES, IN), random_edges())


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("reason", ["message hooks", "explain mode", "sparse"])
def test_calls_we_cannot_reproduce_go_to_pyg_with_one_warning(reason):
    models, x, edges = pair(two_layers()), leaf(NODES, IN), random_edges()
    mask = torch.rand(EDGES)
    for model in models:
        if reason == "message hooks":
            model[1].register_message_forward_hook(lambda layer, inputs, out: 3 * out)
        elif reason == "explain mode":
            geometric.explain.algorithm.utils.set_masks(model, mask, edges)
    if reason == "sparse":
        edges = geometric.utils.to_torch_coo_tensor(edges, size=NODES).double()
    with pytest.warns(UserWarning, match=reason) as said:
        for _ in range(2):
            assert_close(models[1](x, edges), models[0](x, edges))
    assert (
        sum(reason in str(warning.message) for warning in said if "PyG's" in str(warning.message))
        == 1
    )


@pytest.mark.parametrize("make", [GAT, GATv2, Transformer])
def test_returning_attention_weights(make):
    layers, inputs = pair(make(IN)), (leaf(NODES, IN), random_edges())
    with pytest.warns(UserWarning, match="return_attention_weights"):
        assert_close(*(layer(*inputs, return_attention_weights=True) for layer in layers))
