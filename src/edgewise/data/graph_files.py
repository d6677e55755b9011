"""GraphML, GML and GEXF files, read by NetworkX, as a table of nodes and a table of edges."""

import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from edgewise.data.errors import InputError
from edgewise.data.reading import Source, from_records
from edgewise.data.table import Table, name_key

_FORMATS = {".graphml": "GraphML", ".gml": "GML", ".gexf": "GEXF"}


def format_suffix(source: Source) -> str:
    """A path's suffix in lower case, looking past `.gz`. Empty for a data frame."""
    if not isinstance(source, str | os.PathLike):
        return ""
    return Path(Path(source).name.lower().removesuffix(".gz")).suffix


def is_graph_file(source: Source) -> bool:
    return format_suffix(source) in _FORMATS


def read_node_table(source: Any, id: str) -> Table:
    """The nodes' names in the column `id`, then their attributes."""
    graph = _read(source)
    if not len(graph):
        raise InputError(f"{source} has no nodes.")
    defaults = graph.graph.get("node_default", {})
    names, taken = _names(graph, id), [_attribute(graph, id) or id]
    rows = [{id: names[n], **_plain(defaults, own, taken)} for n, own in graph.nodes(data=True)]
    if all(own.get("label") == n for n, own in graph.nodes(data=True)):  # GEXF's default label
        rows = [_plain({}, row, ["label"] if id != "label" else []) for row in rows]
    return from_records(rows, [id], f"{source} (nodes)")


def read_edge_table(source: Any, id: str | None = None) -> tuple[Table, bool]:
    """The columns source and target, then the attributes; and whether the graph is undirected."""
    graph = _read(source)
    defaults, ends = graph.graph.get("edge_default", {}), ["source", "target"]
    names, taken = _names(graph, id), [*ends, "networkx_key"]
    rows = [
        {"source": names[first], "target": names[second], **_plain(defaults, own, taken)}
        for first, second, own in graph.edges(data=True)
    ]
    return from_records(rows, ends, f"{source} (edges)"), not graph.is_directed()


def _attribute(graph: Any, id: str | None) -> str | None:
    """The nodes' attribute that answers to `id`, if any."""
    names = dict.fromkeys(name for own in graph.nodes.values() for name in own)
    return next((name for name in names if id and name_key(name) == name_key(id)), None)


def _names(graph: Any, id: str | None) -> dict[Any, Any]:
    """What each node is called: its attribute `id`, or else the file's own id for it."""
    attribute = _attribute(graph, id)
    return dict(graph.nodes(data=attribute)) if attribute else {node: node for node in graph}


def _plain(defaults: dict[str, Any], own: dict[str, Any], taken: Sequence[str]) -> dict[str, Any]:
    """The attributes that fit a cell, which leaves out drawing instructions."""
    return {
        name: value
        for name, value in {**defaults, **own}.items()
        if name not in taken and isinstance(value, str | int | float)
    }


def _read(source: Any) -> Any:
    import networkx  # takes a fifth of a second

    path, suffix = Path(source), format_suffix(source)
    try:
        if suffix != ".gml":
            return (networkx.read_graphml if suffix == ".graphml" else networkx.read_gexf)(path)
        graph = networkx.read_gml(path, label="id")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    # NetworkX passes on whatever a malformed file makes its parsers raise.
    except (
        networkx.NetworkXException,
        SyntaxError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        EOFError,
        zlib.error,
    ) as error:
        raise InputError(f"{path} is not valid {_FORMATS[suffix]}: {error}.") from error
    # GML's ids are whole numbers, so names are kept in "label". Labels that repeat are data.
    labels = {node: str(label) for node, label in graph.nodes(data="label") if label is not None}
    if len(set(labels.values())) < len(graph):
        return graph
    for attributes in graph.nodes.values():
        del attributes["label"]
    return networkx.relabel_nodes(graph, labels)
