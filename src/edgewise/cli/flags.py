"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

Columns = Annotated[list[str] | None, Parameter(consume_multiple=True, json_list=False)]
Encoding = Annotated[str, Parameter(help="The text encoding of the files, such as cp1252.")]
Device = Annotated[str | None, Parameter(help="cpu, cuda, cuda:1, ... Default: a GPU if present.")]
Edges = Annotated[Path | None, Parameter(help="The edges, for a model of nodes or of a series.")]
