"""Places for a few nodes in the unit square. `links` is `[2, edges]`, sources first."""

import numpy as np

_MARGIN = 0.08
_INNER, _OUTER = 0.26, 0.42


def rings(size: int, links: np.ndarray) -> np.ndarray:
    """Node 0 in the middle, its sources around it, and the rest outside, each near its target."""
    source, target = links
    inner = np.setdiff1d(source[target == 0], [0])
    outer = np.setdiff1d(np.arange(1, size), inner)
    angles, radii = np.zeros(size), np.zeros(size)
    angles[inner], radii[inner] = np.linspace(0, 2 * np.pi, len(inner), endpoint=False), _INNER
    if len(outer):
        wanted = np.array([angles[np.intersect1d(target[source == n], inner)[0]] for n in outer])
        order = np.argsort(wanted, kind="stable")
        even = np.linspace(0, 2 * np.pi, len(outer), endpoint=False)
        angles[outer[order]], radii[outer] = even + (wanted[order] - even).mean(), _OUTER
    return 0.5 + radii[:, None] * np.column_stack([np.sin(angles), -np.cos(angles)])


def spread(size: int, links: np.ndarray) -> np.ndarray:
    """Distances on the page follow those in the graph (Kamada and Kawai 1989)."""
    import networkx  # takes a fifth of a second

    graph = networkx.empty_graph(size)
    graph.add_edges_from(links.T.tolist())
    hops = networkx.floyd_warshall_numpy(graph)
    hops[np.isinf(hops)] = hops[np.isfinite(hops)].max() + 1  # keeps separate pieces on the page
    distances = {node: dict(enumerate(row)) for node, row in enumerate(hops)}
    places = networkx.kamada_kawai_layout(graph, dist=distances)
    points = np.array([places[node] for node in range(size)])
    points -= (points.min(axis=0) + points.max(axis=0)) / 2
    return 0.5 + points * (0.5 - _MARGIN) / (np.abs(points).max() or 1)
