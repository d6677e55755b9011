"""The command that times attention on this machine."""

import json as json_module
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from edgewise.cli.flags import Columns, Device, Encoding
from edgewise.data.errors import InputError
from edgewise.report.terminal import say


def bench(
    *,
    edges: Path | None = None,
    out: Annotated[Path | None, Parameter(alias="-o")] = None,
    json: bool = False,
    heads: int = 4,
    width: int = 16,
    inference: bool = False,
    device: Device = None,
    nodes: Annotated[list[int] | None, Parameter(consume_multiple=True)] = None,
    densities: Annotated[list[float] | None, Parameter(consume_multiple=True)] = None,
    rounds: int = 3,
    limit: float | None = None,
    directed: bool = False,
    edge_columns: Columns = None,
    encoding: Encoding = "utf-8",
    overwrite: bool = False,
) -> None:
    """Time dense masked attention, gather-and-scatter and our kernels, and show where each wins.

    Parameters
    ----------
    edges
        Time the graph in this edge file. Default: random graphs, which take about a minute.
    out
        The .png picture to write.
    json
        Print one JSON object in place of the table.
    heads
        The number of attention heads.
    width
        The width of each head.
    inference
        Time the forward pass alone, with no gradients.
    nodes
        The sizes of the random graphs. Default: 64 to 4,096.
    densities
        The shares of their pairs that are edges. Default: 0.001 to 1.
    rounds
        The turns that each contender takes on each graph.
    limit
        Skip calls that would take more seconds than this. Default: 0.7, or 10 with --edges.
    directed
        Add no reverse edges to the file's.
    edge_columns
        The file's source and target columns. Default: those so named, else the first two.
    overwrite
        Replace the picture even if this command did not draw it.
    """
    from edgewise.bench import draw, survey
    from edgewise.bench.picture import is_our_picture
    from edgewise.data.writing import check_not_input, check_replaceable, write_atomically

    if out is not None:
        if out.suffix.lower() != ".png" or out.is_dir():
            raise InputError(f"Cannot write a picture to {out}. Name a file that ends in .png.")
        check_not_input(out, [edges])
        if not overwrite:
            check_replaceable(out, is_our_picture, "a picture from edgewise bench")
    found = survey(
        edges,
        nodes=nodes,
        densities=densities,
        heads=heads,
        width=width,
        inference=inference,
        device=device,
        rounds=rounds,
        limit=limit,
        directed=directed,
        edge_columns=edge_columns,
        encoding=encoding,
    )
    print(json_module.dumps(found.to_dict()) if json else found.table())
    if out is not None:
        write_atomically(out, draw(found))
        say(f"Wrote {out}.")
