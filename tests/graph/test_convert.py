import subprocess
import sys

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp

import edgewise as ew
from edgewise import Graph


@pytest.mark.parametrize("form", ["coo", "csr", "csc", "lil", "dok", "dia"])
@pytest.mark.parametrize("kind", [sp.coo_array, sp.coo_matrix])
def test_scipy_rows_are_sources_and_weights_line_up(kind, form):
    random = np.random.default_rng(0)
    dense = random.random((5, 7)) * (random.random((5, 7)) < 0.4)
    matrix = kind(dense).asformat(form)
    graph = Graph.from_scipy(matrix)
    assert (graph.num_sources, graph.num_targets) == (5, 7)
    rebuilt = np.zeros((5, 7))
    np.add.at(rebuilt, tuple(graph.edge_index.numpy()), matrix.tocoo().data)
    np.testing.assert_array_equal(rebuilt, dense)


def test_scipy_repeats_and_stored_zeros_are_edges():
    matrix = sp.coo_array(([1.0, 0.0, 2.0], ([1, 0, 1], [0, 2, 0])), shape=(3, 3))
    assert Graph.from_scipy(matrix).edge_index.tolist() == [[1, 0, 1], [0, 2, 0]]
    assert Graph.from_scipy(sp.csr_array((3, 3))).num_edges == 0


def test_bad_matrices_are_refused():
    with pytest.raises(TypeError, match="ndarray"):
        Graph.from_scipy(np.eye(2))
    with pytest.raises(ValueError, match="pad"):
        Graph.from_scipy(sp.bsr_array(np.eye(4), blocksize=(2, 2)))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (nx.DiGraph, [[1, 2, 2], [2, 2, 3]]),
        (nx.MultiDiGraph, [[1, 1, 2, 2], [2, 2, 2, 3]]),
        (nx.Graph, [[1, 2, 2, 2, 3], [2, 2, 3, 1, 2]]),
        (nx.MultiGraph, [[1, 1, 2, 2, 2, 2, 3], [2, 2, 2, 3, 1, 1, 2]]),
    ],
)
def test_networkx_labels_loops_and_repeats(kind, expected):
    original = kind()
    original.add_node(7)
    original.add_edges_from([("b", (0, 1)), ("b", (0, 1)), ((0, 1), (0, 1)), ((0, 1), 0)])
    graph = ew.Graph.from_networkx(original)
    assert graph.edge_index.tolist() == expected
    assert graph.num_targets == 4
    rebuilt = np.zeros((4, 4))
    np.add.at(rebuilt, tuple(graph.edge_index.numpy()), 1)
    np.testing.assert_array_equal(rebuilt, nx.to_numpy_array(original))


def test_networkx_without_edges_or_of_the_wrong_type():
    assert Graph.from_networkx(nx.empty_graph(3)).sizes.tolist() == [3]
    assert Graph.from_networkx(nx.Graph()).num_targets == 0
    with pytest.raises(TypeError, match="NetworkX graph, got dict"):
        Graph.from_networkx({0: [1]})


def test_importing_loads_no_optional_library():
    code = "import sys, edgewise.nn; print({'networkx', 'torch_geometric'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
