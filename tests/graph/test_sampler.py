"""Neighbour sampling: what a block holds, how it is drawn, and the loader around it."""

import itertools
import pickle
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import edgewise as ew
from edgewise.graph import by_source, by_target

NODES, EDGES = 211, 1500


@pytest.fixture(scope="module")
def graph():
    """With loops, repeated edges, a hub, and nodes that no edge enters."""
    ends = torch.randint(NODES - 10, (2, EDGES), generator=torch.Generator().manual_seed(0))
    ends[1, :300] = 7
    return ew.Graph.from_edges(ends, NODES)


def arrays(graph):
    return tuple(part.numpy().copy() for part in by_target(graph)[:2])


def drawn(samples):
    return [[(b.nodes.tolist(), b.edges.tolist()) for b in sample.blocks] for sample in samples]


@pytest.mark.parametrize("fan_out", [[3, 2], ["all", 0, 100]])
@pytest.mark.parametrize("nodes", [[7], [], [210, 7, 3, 150], range(NODES)])
def test_blocks_hold_the_graphs_own_edges(graph, fan_out, nodes):
    x, weights = torch.randn(NODES, 2), np.arange(EDGES)[:, None] / 2
    sampler = ew.NeighbourSampler(graph, features=x, edge_features=weights)
    sample, ends = sampler.sample(nodes, fan_out, seed=1), graph.edge_index
    degrees, targets = ends[1].bincount(minlength=NODES), torch.tensor(nodes, dtype=torch.int64)
    assert torch.equal(sample.targets, targets) and torch.equal(sample.features, x[sample.sources])
    for block, count in zip(reversed(sample.blocks), fan_out, strict=True):
        assert torch.equal(block.nodes[: block.num_targets], targets)
        assert set(block.nodes.tolist()) == {*targets.tolist(), *ends[0, block.edges].tolist()}
        assert len(block.nodes.unique()) == block.num_sources
        assert len(block.edges.unique()) == block.num_edges
        assert torch.equal(block.nodes[block.edge_index], ends[:, block.edges])
        assert torch.equal(block.edge_features[:, 0] * 2, block.edges.double())
        assert torch.equal(block.degrees, degrees[block.nodes])
        expected = degrees[targets].clamp(max=EDGES if count == "all" else count)
        assert torch.equal(block.edge_index[1].bincount(minlength=len(targets)), expected)
        assert block.sampled == (not torch.equal(expected, degrees[targets]))
        checked = ew.Graph.from_edges(block.edge_index, (block.num_sources, block.num_targets))
        for form in by_target, by_source:
            assert all(map(torch.equal, form(block)[:3], form(checked)[:3]))
        assert block.without_self_loops().num_edges == checked.without_self_loops().num_edges
        targets = block.nodes


def test_every_subset_is_equally_likely_across_nodes_and_seeds():
    sampler = ew.NeighbourSampler((np.arange(2001) * 6, np.zeros(12000, int)))
    draws = [sampler.sample(range(2000), [3], seed=seed).blocks[0].edges for seed in range(10)]
    subsets = (torch.stack(draws).view(10, 2000, 3) % 6).sort().values
    counts = Counter(map(tuple, subsets.flatten(0, 1).tolist()))
    assert set(counts) == set(itertools.combinations(range(6), 3))
    assert chisquare([*counts.values()]).pvalue > 0.001
    codes = (2**subsets).sum(2)
    for same in codes[1:] == codes[:-1], codes[:, 1:] == codes[:, :-1]:
        assert same.double().mean() == pytest.approx(1 / 20, abs=0.006)


def test_a_hubs_edges_are_equally_likely():
    sampler = ew.NeighbourSampler((np.array([0, 1000]), np.zeros(1000, int)))
    draws = [sampler.sample([0], [200], seed=seed).blocks[0].edges for seed in range(200)]
    assert all(len(edges.unique()) == 200 for edges in draws)
    # Drawing a fifth without replacement shrinks the variance by that much.
    assert 850 < chisquare(torch.cat(draws).bincount()).statistic / 0.8 < 1150


def test_a_nodes_draw_does_not_depend_on_its_batch(graph):
    sampler = ew.NeighbourSampler(graph)
    alone, joined = (sampler.sample(nodes, [4, 3], seed=5) for nodes in ([7], [1, 2, 7]))
    for part, whole in zip(alone.blocks, joined.blocks, strict=True):
        assert torch.isin(part.edges, whole.edges).all()


def test_epochs_differ_and_repeat(graph):
    mask, state = torch.arange(NODES) % 2 == 0, torch.get_rng_state()
    loader = ew.NeighbourLoader(graph, [2], nodes=mask, batch_size=25)
    first, second = list(loader), list(loader)
    assert len(first) == len(loader) == 5 and drawn(first) != drawn(second)
    assert sorted(torch.cat([s.targets for s in first]).tolist()) == [*range(0, NODES, 2)]
    loader.epoch = 1
    assert drawn(loader) == drawn(second) and torch.equal(torch.get_rng_state(), state)
    fixed = ew.NeighbourLoader(graph, [2], batch_size=100, shuffle=False, drop_last=True)
    assert [s.targets[0] for s in fixed] == [0, 100] and drawn(fixed) != drawn(fixed)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1), ("forkserver", 1)])
def test_workers_draw_the_same(graph, start, workers):
    ew.aggregate(torch.randn(NODES, 15), graph)  # starts the kernels' threads before the fork
    options = {"num_workers": workers, "multiprocessing_context": start, "persistent_workers": True}
    here, there = (ew.NeighbourLoader(graph, [3, 2], batch_size=80, **o) for o in ({}, options))
    for _ in range(2):
        assert drawn(there) == drawn(here)


def test_the_documented_example_runs_with_workers_as_a_script(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "sampling.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    source = example.replace("features=x)", "features=x, num_workers=1)")
    script = tmp_path / "script.py"
    script.write_text(f"{source}print(loader.num_workers, loader.epoch)")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert result.stdout == "1 2\n", result.stderr


@pytest.mark.parametrize(
    ("global_method", "argument", "expected"),
    [
        ("forkserver", None, "fork"),
        ("forkserver", "forkserver", "forkserver"),
        ("spawn", None, None),
    ],
)
def test_fork_replaces_only_a_default_forkserver(
    graph, global_method, argument, expected, monkeypatch
):
    monkeypatch.setattr("multiprocessing.get_start_method", lambda allow_none: global_method)
    loader = ew.NeighbourLoader(graph, [2], num_workers=1, multiprocessing_context=argument)
    context = loader.multiprocessing_context
    assert (context and context.get_start_method()) == expected


def test_features_that_a_worker_could_not_send_are_refused(graph):
    learnt = torch.ones(NODES, 2, requires_grad=True)
    assert next(iter(ew.NeighbourLoader(graph, [2], features=learnt))).features.requires_grad
    with pytest.raises(ValueError, match="features requires a gradient"):
        ew.NeighbourLoader(graph, [2], features=learnt, num_workers=1)
    with pytest.raises(TypeError, match="features must be in this machine's byte order"):
        ew.NeighbourLoader(graph, [2], features=np.ones(NODES, np.dtype("f4").newbyteorder()))


def test_maps_of_files_are_neither_copied_nor_pickled(graph, tmp_path):
    offsets, sources = arrays(graph)
    features = np.random.default_rng(0).normal(size=(EDGES + 3, 40))
    for name, array in enumerate([offsets.astype(np.uint32), sources.astype(np.int64), features]):
        np.save(tmp_path / f"{name}.npy", array)
    *edges, mapped = (np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in range(3))
    sampler = ew.NeighbourSampler(tuple(edges), edge_features=mapped[3:, ::2])
    pickled = pickle.dumps(sampler)
    assert len(pickled) < sources.nbytes
    expected = ew.NeighbourSampler(graph).sample([7, 9], [5, 5], seed=0)
    sample = pickle.loads(pickle.dumps(pickle.loads(pickled))).sample([7, 9], [5, 5], seed=0)
    assert torch.equal(sample.sources, expected.sources)
    block = sample.blocks[0]
    assert np.array_equal(block.edge_features, features[3:, ::2][block.edges])


def test_a_block_moves_and_pickles_whole(graph):
    block = ew.NeighbourSampler(graph, edge_features=torch.ones(EDGES)).whole_block([7])
    moved = pickle.loads(pickle.dumps(block)).to("meta")
    assert block.to("cpu") is block and isinstance(moved, ew.Block)
    assert all(t.is_meta for t in (moved.nodes, moved.edge_features, moved.degrees, moved.loops))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fan_out": [-1]}, ValueError, 'not "all" must be at least 0'),
        ({"fan_out": 5}, TypeError, "for each layer"),
        ({"fan_out": [2.5]}, TypeError, "whole number"),
        ({"nodes": [3, NODES]}, IndexError, "nodes has 211"),
        ({"nodes": [-1]}, IndexError, "nodes has -1"),
        ({"nodes": [3, 4, 3]}, ValueError, "3 more than once"),
        ({"nodes": [0.5]}, TypeError, "integers"),
        ({"nodes": [True]}, ValueError, "mask"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"seed": -1}, ValueError, "seed"),
        ({"features": torch.ones(3)}, ValueError, r"features must be \[nodes"),
        ({"edge_features": [1.0]}, TypeError, "array or a tensor"),
        ({"graph": ew.Graph.complete(3)}, ValueError, "complete"),
        ({"graph": ew.Graph.from_edges([[0], [0]], (2, 1))}, ValueError, "same nodes"),
        ({"graph": torch.zeros(2, 3)}, TypeError, "offsets, sources"),
        ({"graph": (np.array([0, 2]), np.array([0]))}, ValueError, "from 0 to"),
        ({"graph": (np.array([0, 2, 1]), np.array([0]))}, ValueError, "after node 1"),
        ({"graph": (np.array([0, 2]), np.array([0, 1]))}, IndexError, "edge 1 has source 1"),
        ({"graph": (np.array([0, 1]), np.array([0.0]))}, TypeError, "integers"),
    ],
)
def test_mistakes(graph, options, error, message):
    with pytest.raises(error, match=message):
        ew.NeighbourLoader(**{"graph": graph, "fan_out": [2], **options})


def test_arrays_that_change_later_are_caught(graph):
    offsets, sources = arrays(graph)
    sampler = ew.NeighbourSampler((offsets, sources))
    sources[:] = -5
    with pytest.raises(ValueError, match="sources changed"):
        sampler.sample([7], [2], seed=0)
    offsets[8] = 0
    with pytest.raises(ValueError, match="offsets changed"):
        sampler.sample([7], [2], seed=0)
