"""Structural encodings against dense float64 formulas."""

from functools import partial

import networkx as nx
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.sparse.csgraph import shortest_path

import edgewise as ew
from edgewise import Graph
from edgewise.nn import ShortestPathBias, shortest_paths
from edgewise.nn.structural import iterative_solver, walks

laplacian = partial(ew.nn.laplacian_encoding, dtype=torch.float64)
returns = partial(ew.nn.random_walk_encoding, dtype=torch.float64)
degrees = partial(ew.nn.degree_encoding, dtype=torch.float64)
PER_NODE = [partial(laplacian, count=5), partial(returns, steps=7), degrees]


def untidy(seed, nodes=None):
    """A directed graph with repeats, loops, isolated nodes and weights, some of them zero."""
    random = np.random.default_rng(seed)
    nodes = int(random.integers(0, 45)) if nodes is None else nodes
    edges = int(nodes * random.choice([0, 0.4, 1, 3]) if nodes < 100 else 2 * nodes)
    ends = random.integers(0, max(nodes, 1), (2, edges))
    weight = 10 ** random.uniform(-2, 1, edges) * (random.random(edges) > 0.1)
    return Graph.from_edges(torch.from_numpy(ends), nodes), torch.from_numpy(weight)


def copies(graph, count):
    return nx.disjoint_union_all([graph] * count)


SMALL = {
    "two triangles": copies(nx.cycle_graph(3), 2),
    "many components": copies(nx.path_graph(3), 11),
    "equal components": nx.disjoint_union(copies(nx.cycle_graph(8), 2), nx.empty_graph(2)),
    "one edge": nx.path_graph(2),
    "one node": nx.empty_graph(1),
    "no edges": nx.empty_graph(7),
}
LARGE = {
    "path": nx.path_graph(400),
    "ring": nx.cycle_graph(400),
    "star": nx.star_graph(400),
    "wheel": nx.wheel_graph(400),
    "tree": nx.balanced_tree(3, 5),
    "torus": nx.grid_2d_graph(20, 20, periodic=True),
    "hypercube": nx.hypercube_graph(9),
    "clique": nx.complete_graph(260),
    "bipartite": nx.complete_bipartite_graph(60, 220),
    "lollipop": nx.lollipop_graph(200, 200),
    "caves": nx.connected_caveman_graph(6, 70),
    "scale-free": nx.barabasi_albert_graph(400, 3, seed=0),
    "two rings": copies(nx.cycle_graph(270), 2),
}
NAMED = SMALL | LARGE


def adjacency(graph, weight=None):
    matrix = np.zeros((graph.num_targets,) * 2)
    np.add.at(matrix, tuple(graph.edge_index.numpy()), 1 if weight is None else weight.numpy())
    return matrix


def inverse(x):
    return np.divide(1, x, out=np.zeros_like(x), where=x > 0)


def check_eigenvectors(graph, count, weight=None, skip="first"):
    matrix = adjacency(graph, weight)
    matrix += matrix.T.copy()
    np.fill_diagonal(matrix, 0)
    root = np.sqrt(matrix.sum(1))
    operator = np.eye(len(matrix)) - inverse(root)[:, None] * matrix * inverse(root)
    values = np.linalg.eigvalsh(operator)
    values = (values[1:] if skip == "first" else values[values > 1e-11])[:count]
    out = laplacian(graph, count, weight=weight, skip=skip).numpy()
    assert out.shape == (len(matrix), count)
    vectors, padding = np.split(out, [len(values)], axis=1)
    assert not padding.any()
    assert_allclose(vectors.T @ vectors, np.eye(len(values)), atol=1e-10)
    assert_allclose(operator @ vectors, vectors * values, atol=2e-7)
    assert_allclose((vectors * (operator @ vectors)).sum(0), values, atol=1e-10)
    assert_allclose(root @ vectors, 0, atol=1e-8)


def check_returns(graph, steps, weight=None):
    matrix = adjacency(graph, weight)
    moves = inverse(matrix.sum(1))[:, None] * matrix
    powers = [np.linalg.matrix_power(moves, step + 1).diagonal() for step in range(steps)]
    out = returns(graph, steps, weight=weight)
    assert_allclose(out, np.stack(powers, axis=1), atol=1e-13)
    assert ((out >= 0) & (out <= 1)).all()


@pytest.mark.parametrize("seed", range(40))
def test_untidy_graphs_match_the_formulas(seed):
    graph, weights = untidy(seed, 330 if seed < 2 else None)
    for weight in (None, weights):
        check_eigenvectors(graph, 6, weight)
        check_eigenvectors(graph, 6, weight, "zeros")
        check_returns(graph, 1 + seed % 8 if seed > 1 else 7, weight)
        matrix = adjacency(graph, weight)
        sums = np.stack([matrix.sum(0), matrix.sum(1)], axis=1)
        assert_allclose(degrees(graph, weight=weight), np.log1p(sums))
    if graph.num_targets:
        hops = np.nan_to_num(shortest_path(adjacency(graph), unweighted=True), posinf=-1)
        assert_allclose(shortest_paths(graph), hops[tuple(graph.completed().edge_index.numpy())])


@pytest.mark.parametrize("name", NAMED)
def test_symmetric_graphs_match_the_formulas(name):
    graph = Graph.from_networkx(NAMED[name])
    check_eigenvectors(graph, 8)
    check_eigenvectors(graph, 3, skip="zeros")
    check_returns(graph, 6)


@pytest.mark.parametrize("name", LARGE)
def test_polynomials_alone_find_repeated_eigenvalues(name, monkeypatch):
    monkeypatch.setattr(iterative_solver, "FACTOR_ENTRIES_PER_NODE", 0)
    monkeypatch.setattr(iterative_solver, "WHOLE_SPAN_NODES", 0)
    check_eigenvectors(Graph.from_networkx(LARGE[name]), 7)


@pytest.mark.parametrize("nodes", [9, 300])
def test_edges_too_light_to_tell_from_none(nodes):
    graph = Graph.from_networkx(nx.cycle_graph(nodes, nx.DiGraph))
    weight = torch.ones(nodes, dtype=torch.float64)
    weight[:: nodes // 3] = 1e-30
    check_eigenvectors(graph, 5, weight)


def test_weights_of_wildly_different_sizes(monkeypatch):
    monkeypatch.setattr(iterative_solver, "MAX_WORK", 10**9)  # too little for iterating alone
    graph = Graph.from_networkx(nx.gnm_random_graph(300, 600, seed=0, directed=True))
    weight = 10 ** torch.from_numpy(np.random.default_rng(0).uniform(-24, 0, 600))
    check_eigenvectors(graph, 8, weight)


def test_eigenvectors_ignore_autocast():
    graph = Graph.from_networkx(LARGE["scale-free"])
    with torch.autocast("cpu", torch.bfloat16):
        found = laplacian(graph, 20)
    assert torch.equal(found, laplacian(graph, 20))
    check_eigenvectors(graph, 20)


def test_more_vectors_than_a_large_graph_has():
    check_eigenvectors(Graph.from_networkx(nx.path_graph(270)), 300)


def test_two_triangles_are_told_apart():
    vectors = laplacian(Graph.from_networkx(SMALL["two triangles"]), 1)
    assert_allclose(vectors[:, 0], np.array([1, 1, 1, -1, -1, -1]) / 6**0.5)


@pytest.mark.parametrize("directed", [False, True])
def test_walks_through_hubs(directed, monkeypatch):
    monkeypatch.setattr(walks, "HUB_DEGREE", 4)
    graph, weight = untidy(3, 300)
    if not directed:
        ends = graph.edge_index
        graph, weight = Graph.from_edges(torch.cat([ends, ends.flip(0)], 1), 300), weight.repeat(2)
    check_returns(graph, 7, weight)


@pytest.mark.parametrize("steps", [1, 2, 9, 20])
def test_dense_items_take_matrix_products(steps, monkeypatch):
    graph, weight = untidy(1, 120)
    monkeypatch.setattr(walks, "SPARSE_COST", 10**9)
    monkeypatch.delattr(walks, "_large_item")
    monkeypatch.setattr(walks, "SMALL_ITEM", 0)
    check_returns(graph, steps, weight)


def test_items_do_not_depend_on_their_batch():
    graphs, weights = zip(
        *(untidy(seed, {4: 0, 9: 300}.get(seed)) for seed in range(90)), strict=True
    )
    batch = Graph.batch(graphs)
    for encode in PER_NODE:
        alone = [encode(graph, weight=w) for graph, w in zip(graphs, weights, strict=True)]
        assert torch.equal(encode(batch, weight=torch.cat(weights)), torch.cat(alone))
    assert torch.equal(shortest_paths(batch), torch.cat([shortest_paths(g) for g in graphs]))


def test_threads_change_nothing(monkeypatch):
    graph = Graph.batch([Graph.from_networkx(g) for g in (LARGE["torus"], *SMALL.values())])
    monkeypatch.setattr(iterative_solver, "FACTOR_ENTRIES_PER_NODE", 0)
    monkeypatch.setattr(iterative_solver, "WHOLE_SPAN_NODES", 0)
    expected = [encode(graph) for encode in PER_NODE]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(walks, "GROUPS_PER_CALL", 2)
    monkeypatch.setattr(walks, "ITEMS_PER_CALL", 2)
    for encode, alone in zip(PER_NODE, expected, strict=True):
        assert torch.equal(encode(graph), alone)


def test_relabelling_permutes_the_rows():
    graph = Graph.from_networkx(nx.gnm_random_graph(23, 70, seed=1))
    order = torch.randperm(23, generator=torch.Generator().manual_seed(0))
    relabelled = Graph.from_edges(order[graph.edge_index], 23)
    for encode in PER_NODE:
        assert_allclose(encode(relabelled)[order], encode(graph), atol=1e-11)


def test_complete_graphs_need_no_edge_list():
    graph = Graph.complete([3, 4], causal=True)
    listed = Graph.from_edges(graph.edge_index, 7, sizes=[3, 4])
    for encode in (*PER_NODE, shortest_paths):
        assert torch.equal(encode(graph), encode(listed))


def test_a_long_ring_and_a_huge_star_match_closed_forms():
    nodes = 100_000
    line = torch.arange(nodes)
    ring = Graph.from_edges(torch.stack([line, line.roll(1)]), nodes)
    vectors = laplacian(ring, 4)
    values = (vectors - vectors.roll(1, 0)).square().sum(0) / 2
    assert_allclose(values, 2 * np.sin(np.pi * np.array([1, 1, 2, 2]) / nodes) ** 2, rtol=1e-6)
    spokes = torch.stack([torch.zeros_like(line), line + 1])
    star = returns(Graph.from_edges(torch.cat([spokes, spokes.flip(0)], 1), nodes + 1), 4)
    assert_allclose(star[[0, 1, -1]], [[0, 1, 0, 1], *[[0, 1 / nodes, 0, 1 / nodes]] * 2])


def test_work_past_the_limits_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="10,000,000,000 pairs"):
        shortest_paths(Graph.complete(100_000))
    graph = Graph.from_networkx(LARGE["hypercube"])
    monkeypatch.setattr(walks, "MAX_VISITS", 100_000)
    with pytest.raises(ValueError, match=r"item 0 \(512 nodes\).*at most \d steps"):
        returns(graph, 16)
    assert returns(graph, 2)[0, 1] == pytest.approx(1 / 9)
    monkeypatch.setattr(iterative_solver, "MAX_WORK", 1000)
    with pytest.raises(ValueError, match="512 nodes need more"):
        laplacian(graph, 4)


@pytest.mark.parametrize("encode", PER_NODE)
def test_bad_input_is_refused(encode):
    graph = Graph.from_networkx(nx.path_graph(2))
    for bad in (-1.0, torch.nan, torch.inf):
        with pytest.raises(ValueError, match="edge 1 has"):
            encode(graph, weight=torch.tensor([1.0, bad]))
    with pytest.raises(ValueError, match=r"weight must be \[edges\] = \[2\]"):
        encode(graph, weight=torch.ones(2, 1))
    with pytest.raises(ValueError, match="same nodes"):
        encode(Graph.complete([1, 2], source_sizes=[2, 1]))
    with pytest.raises(TypeError, match="must be a Graph"):
        encode(graph.edge_index)
    with pytest.raises(TypeError, match="dtype"):
        encode(graph, dtype=torch.int64)


def test_bias_has_a_row_for_each_distance_and_learns():
    module = ShortestPathBias(heads=3, max_distance=2)
    bias = module(torch.tensor([-1, 0, 1, 2, 9, 0], dtype=torch.int32))
    assert torch.equal(bias, module.weight[[0, 1, 2, 3, 3, 1]])
    bias.sum().backward()
    assert module.weight.grad[:, 0].tolist() == [1, 2, 1, 2]
    with pytest.raises(TypeError, match="integers"):
        module(torch.ones(3))


def test_bias_can_confine_full_attention_to_the_edges():
    torch.manual_seed(0)
    graph = Graph.batch([Graph.from_networkx(nx.gn_graph(n, seed=n)) for n in (5, 7)])
    module = ShortestPathBias(heads=2, max_distance=2).requires_grad_(False)
    module.weight.fill_(-torch.inf)[2] = 0
    rows = torch.randn(3, 12, 2, 4)
    with ew.backend("reference"):
        full = ew.attention(*rows, graph.completed(), bias=module(shortest_paths(graph)))
        torch.testing.assert_close(full, ew.attention(*rows, graph))
