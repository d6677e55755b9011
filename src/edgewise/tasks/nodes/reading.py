"""The steps of `train nodes` from the user's files to a split and the arrays to train on."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from edgewise.data.edges import read_edges, read_ids
from edgewise.data.errors import InputError, counted, listing
from edgewise.data.features import fit_columns
from edgewise.data.reading import Source
from edgewise.data.splits import Split
from edgewise.data.table import ID_NAMES
from edgewise.tasks import splitting
from edgewise.tasks.edge_inputs import fit_edge_columns
from edgewise.tasks.model import Model
from edgewise.tasks.nodes.arrays import PreparedNodes
from edgewise.tasks.nodes.inputs import NodeInputs, read_nodes
from edgewise.tasks.settings import Settings

log = logging.getLogger(__name__)


def read_for_training(
    nodes: Source,
    edges: Source | None,
    *,
    targets: list[str],
    id: str | None,
    edge_columns: Sequence[str] | None,
    directed: bool,
    ignore: Sequence[str],
    categorical: Sequence[str],
    encoding: str,
    settings: Settings,
    parent: Model | None,
) -> tuple[NodeInputs, PreparedNodes, Split]:
    """Read, check and split the nodes. `parent` is the model being fine-tuned."""
    table, edges = read_nodes(nodes, edges, id, targets, encoding)
    saved = cast(NodeInputs, parent.inputs) if parent else None
    id = id or table.identify(None, [saved.id, *ID_NAMES] if saved else ID_NAMES, "--id")
    ids = read_ids(table, id)
    links = read_edges(edges, ids, columns=edge_columns, encoding=encoding, id=id)
    for name in (*ignore, *categorical):
        if not links.table.find(name):
            table.require(name)
    ignored = [name for name in ignore if table.find(name)]
    splitting.check_roles(table, [id, *targets, *ignored])
    log.info(
        f"Read {counted(len(table), 'node')}, named by column {id!r}, and "
        f"{counted(links.index.shape[1], 'directed edge' if directed else 'edge')}."
    )
    split = splitting.split_rows(table, ids, targets, settings, parent)
    reserved = [id, *targets, *ignored, *splitting.split_columns(table, settings)]
    names = table.other_columns(reserved)
    periods = splitting.periods(table, split, settings)
    if saved is None:
        classes = {column for column in map(table.find, categorical) if column}
        columns = fit_columns(table, names, split.train, classes)
        training = np.zeros(len(table), bool)
        training[split.train] = True
        known = links.take(np.flatnonzero(periods[0][links.index].all(0))) if periods else links
        on_edges = fit_edge_columns(known, training, [*ignore, *reserved], categorical)
        if not columns:
            log.info("Inputs: each node's number of edges, since no column serves as one.")
        inputs = NodeInputs(id, links.ends, directed, columns, on_edges, degrees=True)
    else:
        inputs = replace(saved, id=id, ends=links.ends, directed=directed or saved.directed)
        used = {table.find(column.name) for column in inputs.columns}
        if unused := [name for name in names if name not in used]:
            log.warning(f"Left out, as no input of the saved model: {listing(unused)}.")
        if categorical:
            log.warning("--categorical is not used, since each input keeps its saved type.")
        for column in inputs.columns:
            if table.require(column.name) not in names:
                raise InputError(
                    f"Column {column.name!r} is an input of the model in {settings.fine_tune}, so "
                    "it cannot be a target or be left out."
                )
    return inputs, inputs.prepare(table, links, periods), split
