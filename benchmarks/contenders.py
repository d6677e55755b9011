"""Each layer and operator, and its peer in PyG, as steps that can take turns on one input."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric import nn as pyg
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import scatter, softmax, to_torch_csr_tensor

import edgewise as ew
from benchmarks import harness


@dataclass(frozen=True)
class Setting:
    edge_index: Tensor
    nodes: int
    heads: int = 4
    head_width: int = 16
    edge_width: int | None = None
    dropout: float = 0.0
    new_graph: bool = False
    """Each step gets its edges in a new tensor, so nothing prepared for the last is of use."""
    training: bool = True
    compile: Sequence[str] = tuple(harness.COMPILED)
    check_results: bool = True
    """If False, no step is run, and the caller compares their results."""

    @property
    def width(self) -> int:
        return self.heads * self.head_width

    def edges(self) -> Tensor:
        return self.edge_index.clone() if self.new_graph else self.edge_index

    def graphs(self) -> Callable[[], ew.Graph]:
        kept = ew.Graph.from_edges(self.edge_index, self.nodes)
        return lambda: ew.Graph.from_edges(self.edges(), self.nodes) if self.new_graph else kept

    def step(self, call: Callable[[], Tensor], inputs: Sequence[Tensor]) -> harness.Step:
        if self.training:
            return harness.with_gradients(call, inputs)
        return torch.inference_mode()(call)

    def forms(self, peer: Any) -> dict[str, Any]:
        return {"eager": peer, **harness.compiled(peer, self.compile)}


class Contenders(NamedTuple):
    ours: dict[str, harness.Step]
    peers: dict[str, harness.Step]


def _attending(theirs: type, native: type, s: Setting) -> tuple[nn.Module, nn.Module]:
    shape = s.width, s.head_width, s.heads
    native_shape = (s.width, s.heads) if native is ew.nn.Attention else shape
    return (
        theirs(*shape, edge_dim=s.edge_width, dropout=s.dropout),
        native(*native_shape, edge_width=s.edge_width, dropout=s.dropout),
    )


def _isomorphic(theirs: type, native: type, s: Setting) -> tuple[nn.Module, nn.Module]:
    # Among millions of ReLUs, rounding flips one, and then the gradients cannot be compared.
    mlp = nn.Sequential(nn.Linear(s.width, s.width), nn.SiLU(), nn.Linear(s.width, s.width))
    return theirs(mlp), native(copy.deepcopy(mlp))


# Each native layer has as many matrix products as its peer. The tests check their results.
ATTENTION_LAYERS = {
    "Transformer": partial(_attending, pyg.TransformerConv, ew.nn.Attention),
    "GAT": partial(_attending, pyg.GATConv, ew.nn.GAT),
    "GATv2": partial(_attending, pyg.GATv2Conv, ew.nn.GATv2),
}
LAYERS = ATTENTION_LAYERS | {
    "GCN": lambda s: (pyg.GCNConv(s.width, s.width), ew.nn.GCN(s.width, s.width)),
    "SAGE": lambda s: (pyg.SAGEConv(s.width, s.width), ew.nn.GraphSAGE(s.width, s.width)),
    "GIN": partial(_isomorphic, pyg.GINConv, ew.nn.GIN),
    "GINE": partial(_isomorphic, pyg.GINEConv, ew.nn.GINE),
}


def layer(kind: str, s: Setting) -> Contenders:
    """Ours native and through `from_pyg`; PyG's eager, compiled and on a ready CSR tensor."""
    torch.manual_seed(0)
    device = s.edge_index.device
    theirs, native = (module.to(device).train(s.training) for module in LAYERS[kind](s))
    converted = ew.from_pyg(copy.deepcopy(theirs))
    x = torch.randn(s.nodes, s.width, device=device, requires_grad=s.training)
    edge_width = s.width if kind == "GINE" else kind in ATTENTION_LAYERS and s.edge_width
    features = [torch.randn(s.edge_index.shape[1], edge_width, device=device)] if edge_width else []

    def step(module: nn.Module, graphs: Callable[[], Any] = s.edges) -> harness.Step:
        return s.step(lambda: module(x, graphs(), *features), [x, *module.parameters()])

    ours = {"native": step(native, s.graphs()), "from_pyg": step(converted)}
    peers = {name: step(form) for name, form in s.forms(theirs).items()}
    if kind in ("GCN", "SAGE", "GIN") and not s.new_graph:
        edge_index, weight, prepared = s.edge_index, None, copy.deepcopy(theirs)
        if kind == "GCN":
            edge_index, weight = gcn_norm(edge_index, num_nodes=s.nodes)
            prepared.normalize = False
        matrix = _csr(edge_index, weight, s.nodes)
        peers["CSR"] = step(prepared, lambda: matrix)
    if s.dropout and s.training:  # the masks differ, so compare without them
        harness.check(step(converted.eval())(), step(theirs.eval())())
        converted.train(), theirs.train()
    elif s.check_results:
        for peer in peers.values():
            harness.check(ours["from_pyg"](), peer())
    return Contenders(ours, peers)


def _csr(edge_index: Tensor, weight: Tensor | None, nodes: int) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # CSR tensors are in beta
        return to_torch_csr_tensor(edge_index.flip(0), weight, size=nodes)


def pyg_weights(query: Tensor, key: Tensor, edge_index: Tensor) -> Tensor:
    products = query.index_select(0, edge_index[1]) * key.index_select(0, edge_index[0])
    return softmax(products.sum(-1) * key.shape[-1] ** -0.5, edge_index[1], num_nodes=len(query))


def pyg_attention(query: Tensor, key: Tensor, value: Tensor, edge_index: Tensor) -> Tensor:
    messages = pyg_weights(query, key, edge_index)[..., None] * value.index_select(0, edge_index[0])
    return scatter(messages, edge_index[1], 0, len(query))


def pyg_featured_attention(
    query: Tensor, key: Tensor, value: Tensor, features: Tensor, edge_index: Tensor
) -> Tensor:
    """As in `TransformerConv`, `features` are added to both keys and values."""
    source, target = edge_index
    products = query.index_select(0, target) * (key.index_select(0, source) + features)
    weights = softmax(products.sum(-1) * key.shape[-1] ** -0.5, target, num_nodes=len(query))
    messages = weights[..., None] * (value.index_select(0, source) + features)
    return scatter(messages, target, 0, len(query))


def featured_attention(
    query: Tensor, key: Tensor, value: Tensor, features: Tensor, graph: ew.Graph
) -> Tensor:
    return ew.attention(query, key, value, graph, edge_key=features, edge_value=features)


def pyg_aggregate(x: Tensor, edge_index: Tensor, reduce: str) -> Tensor:
    return scatter(x.index_select(0, edge_index[0]), edge_index[1], 0, len(x), reduce)


OPERATORS = (
    "attention", "attention_weights", "aggregate sum", "aggregate max", "reduce_edges", "softmax",
)  # fmt: skip


def operator(kind: str, s: Setting) -> Contenders:
    torch.manual_seed(0)
    name, _, reduce = kind.partition(" ")
    by_head, edges = (s.nodes, s.heads, s.head_width), s.edge_index.shape[1]
    peer, shapes = {
        "attention": (pyg_attention, [by_head] * 3),
        "featured_attention": (pyg_featured_attention, [*[by_head] * 3, (edges, *by_head[1:])]),
        "attention_weights": (pyg_weights, [by_head] * 2),
        "aggregate": (partial(pyg_aggregate, reduce=reduce), [(s.nodes, s.width)]),
        "reduce_edges": (lambda x, ends: scatter(x, ends[1], 0, s.nodes), [(edges, s.width)]),
        "softmax": (lambda x, ends: softmax(x, ends[1], num_nodes=s.nodes), [(edges, s.heads)]),
    }[name]
    inputs = [torch.randn(shape, device=s.edge_index.device) for shape in shapes]
    if reduce == "max":  # the peers share out the gradient of a tie in different ways
        inputs = [inputs[0].argsort(0) / s.nodes + 1]
    inputs = [x.requires_grad_(s.training) for x in inputs]

    def step(function: Callable[..., Tensor], graphs: Callable[[], Any]) -> harness.Step:
        return s.step(lambda: function(*inputs, graphs()), inputs)

    function = featured_attention if name == "featured_attention" else getattr(ew, name)
    function = partial(function, reduce=reduce) if reduce else function
    ours = step(function, s.graphs())
    peers = {name: step(form, s.edges) for name, form in s.forms(peer).items()}
    if reduce and not s.new_graph:
        matrix = _csr(s.edge_index, None, s.nodes)
        peers["CSR"] = step(lambda x, rows: torch.sparse.mm(rows, x, reduce), lambda: matrix)
    for peer_step in peers.values() if s.check_results else ():
        harness.check(ours(), peer_step())
    return Contenders({"native": ours}, peers)
