"""The division of a graph's rows into the segments of the GPU kernels."""

import pytest
import torch
from cases import any_graph, edges, seeds

from edgewise.ops import schedule


def test_hubs_are_split_and_other_rows_are_sorted_by_degree(monkeypatch):
    monkeypatch.setattr(schedule, "MIN_CHUNK_SIZE", 2)
    monkeypatch.setattr(schedule, "MIN_SORTED_EDGES", 0)
    graph = edges([[0, target] for target in (0, 1, 1, 1, 1, 1, 3, 3)], 4)
    *_, segments, hubs = schedule.get_scheduled_adjacency(graph, transposed=False)
    assert hubs.tolist() == [[1, 0, 3, 5]]
    assert segments[segments[:, 0] >= 0].tolist() == [
        [1, 1, 3, 5],
        [1, 3, 5, 5],
        [1, 5, 6, 5],
        [3, 6, 8, 2],
        [0, 0, 1, 1],
        [2, 6, 6, 0],
    ]


@pytest.mark.parametrize("transposed", [False, True])
@seeds
def test_segments_cover_each_edge_once(seed, transposed, monkeypatch):
    monkeypatch.setattr(schedule, "MIN_CHUNK_SIZE", 1 + seed % 3)
    graph = any_graph(seed)
    index = schedule.get_scheduled_adjacency(graph, transposed=transposed)
    assert schedule.get_scheduled_adjacency(graph, transposed=transposed) is index
    offsets, segments = index[0], index[-2]
    if segments is None:
        assert (offsets.diff() <= schedule.MIN_CHUNK_SIZE).all()
        return
    actual = sorted(
        (position, row)
        for row, start, stop, _ in segments.tolist()
        for position in range(start, stop)
        if row >= 0
    )
    assert actual == list(enumerate(torch.repeat_interleave(offsets.diff()).tolist()))
