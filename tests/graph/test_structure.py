import pickle

import numpy as np
import pytest
import torch
from cases import GRAPHS, any_graph, complete_options, edges, listed_graph, seeds
from torch.testing import assert_close

import edgewise as ew
from edgewise.graph import by_target, sorting


def pairs(graph):
    return graph.edge_index.T.tolist()


@seeds
def test_complete_graphs_follow_the_definition(seed):
    options = complete_options(seed)
    expected, first_source, first_target = [], 0, 0
    sizes, window = options["sizes"], options["window"] or 99
    for targets, sources in zip(sizes, options["source_sizes"] or sizes, strict=True):
        for i in range(targets):
            p = i + sources - targets
            kept = [j for j in range(sources) if abs(p - j) < window]
            kept = [j for j in kept if j <= p or not options["causal"]]
            expected += [[first_source + j, first_target + i] for j in kept]
        first_source, first_target = first_source + sources, first_target + targets
    graph = ew.Graph.complete(**options)
    assert pairs(graph) == expected
    assert (graph.num_sources, graph.num_targets) == (first_source, first_target)
    assert graph.num_edges == len(expected)
    assert graph.sizes.tolist() == sizes


def test_a_complete_graph_stores_no_edges():
    graph = ew.Graph.complete(10**6)
    assert graph.num_edges == 10**12
    with pytest.raises(ValueError, match="at most 2,147,483,647 listed edges"):
        _ = graph.edge_index


@seeds
def test_batching_keeps_nodes_edges_and_items_in_order(seed):
    graphs = [any_graph(seed * step) for step in (1, 1, 3)[: 1 + seed % 3]]
    expected, start = [], torch.zeros(2, 1, dtype=torch.int64)
    for graph in graphs:
        expected.append(graph.edge_index + start)
        start = start + torch.tensor([[graph.num_sources], [graph.num_targets]])
    batch = ew.Graph.batch(graphs)
    assert_close(batch.edge_index, torch.cat(expected, dim=1))
    assert_close(batch.sizes, torch.cat([graph.sizes for graph in graphs]))


@seeds
def test_sorting_for_other_devices_agrees_with_the_cpu(seed):
    graph = listed_graph(seed)
    source, target = graph.edge_index.int()
    assert_close(sorting._sort_anywhere(target, source, graph.num_targets), by_target(graph)[:3])


def test_derived_graphs():
    graph = edges([[1, 1], [0, 1], [1, 1], [2, 2]], 3, sizes=[2, 1])
    assert pairs(graph.with_self_loops()) == [[0, 1], [0, 0], [1, 1], [2, 2]]
    assert pairs(graph.without_self_loops()) == [[0, 1]]
    assert pairs(graph.completed()) == [[0, 0], [1, 0], [0, 1], [1, 1], [2, 2]]
    assert pairs(graph.to_slots(2)) == [[0, 0], [1, 0], [0, 1], [1, 1], [2, 2], [2, 3]]
    assert pairs(graph.from_slots()) == [[0, 0], [0, 1], [1, 2]]
    assert graph.with_self_loops() is graph.with_self_loops()
    assert graph.with_self_loops().sizes.tolist() == [2, 1]


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8, np.uint32])
def test_nothing_outside_can_change_a_graph(dtype):
    given, sizes = np.array([[0, 1], [1, 0]], dtype), torch.tensor([2])
    graph = ew.Graph.from_edges(torch.from_numpy(given), 2, sizes=sizes)
    for outside in (given, sizes, graph.edge_index, graph.sizes):
        outside += 99
    assert (pairs(graph), graph.sizes.tolist()) == ([[0, 1], [1, 0]], [2])
    with pytest.raises(AttributeError):
        graph.num_edges = 5


@pytest.mark.parametrize("name", ["bipartite", "causal window"])
def test_pickles_and_moves(name):
    graph = GRAPHS[name]
    assert pairs(pickle.loads(pickle.dumps(graph))) == pairs(graph)
    assert graph.to("cpu") is graph
    assert graph.to("meta").device.type == "meta"


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: edges([[0, 1], [3, 1]], 3), IndexError, "edge 1 has source 3"),
        (lambda: edges([[2, 2]], (3, 2)), IndexError, "edge 0 has target 2"),
        (lambda: edges([[0, -1]], 3), IndexError, "target -1"),
        (lambda: edges([[2**32, 0]], 3), IndexError, "source 4294967296"),
        (lambda: edges([[0, 2]], 3, sizes=[2, 1]), ValueError, "no edge may cross items"),
        (lambda: edges([], 3, sizes=[2, 2]), ValueError, "sizes add up to 4"),
        (lambda: edges([], 3, sizes=[4, -1]), ValueError, "at least 0"),
        (lambda: edges([], 2**31), ValueError, "at most 2,147,483,647 nodes"),
        (lambda: edges([], 2.0), TypeError, "whole number"),
        (lambda: ew.Graph.from_edges(torch.zeros(2, 3), 3), TypeError, "integers"),
        (lambda: ew.Graph.from_edges(torch.zeros(3, 2).long(), 3), ValueError, r"\[2, edges\]"),
        (lambda: ew.Graph.complete([2**30] * 2), ValueError, "at most"),
        (lambda: ew.Graph.complete(3, window=0), ValueError, "window must be at least 1"),
        (lambda: ew.Graph.complete([3, 1], source_sizes=[2]), ValueError, "source_sizes has 1"),
        (ew.Graph.complete([2, 3], source_sizes=[4, 3]).with_self_loops, ValueError, "cross"),
        (lambda: ew.Graph.batch([]), ValueError, "at least one"),
    ],
)
def test_bad_graphs_are_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_the_given_edges_can_still_be_resized():
    buffer = torch.tensor([[0, 1], [1, 2]])
    graph = ew.Graph.from_edges(buffer, 3)
    buffer.resize_(2, 1000).zero_()
    assert graph.edge_index.tolist() == [[0, 1], [1, 2]]
