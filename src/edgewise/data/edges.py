"""Node ids and the edges that join them: a list, an adjacency matrix or a graph file."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from edgewise.data import cache, graph_files, incoming, records, room
from edgewise.data.errors import InputError, counted, listing
from edgewise.data.large_tables import open_table
from edgewise.data.lookup import Lookup
from edgewise.data.numbers import holds_numbers, read_numbers
from edgewise.data.progress import Progress
from edgewise.data.reading import Source
from edgewise.data.table import Table, name_key, unnamed

log = logging.getLogger(__name__)

WEIGHT = "weight"
_ENDS = ("source", "target")
_OTHER_ENDS = (("from", "to"), ("src", "dst"), ("source_id", "target_id"))
_INDEX = re.compile(r"Unnamed: \d+|index|level_0")  # what pandas calls row numbers made a column
_TOTALS = ("total", "totals", "grandtotal")
_WIDEST_BARE_LIST = 3  # source, target and weight: a square table this small may be either form


@dataclass(frozen=True)
class Edges:
    index: np.ndarray
    """The `[2, edges]` positions of sources and targets among the ids."""
    table: Table
    """A row for each edge."""
    ends: list[str]
    """The columns of `table` that the ends were read from."""
    undirected: bool = False
    """Whether the file itself says that each edge runs both ways."""
    digest: str | None = None
    """For a large file, a hash of `index`."""

    def take(self, rows: np.ndarray) -> "Edges":
        return Edges(self.index[:, rows], self.table.take(rows), self.ends, self.undirected)

    def flowing(self, num_nodes: int, *, directed: bool) -> tuple[np.ndarray, np.ndarray]:
        """The edges to compute on, and the row of `table` that each one came from.

        Unless `directed`, the reverse of each edge whose reverse is missing follows the rest.
        """
        count = self.index.shape[1]
        incoming.check_edge_count(count, self.table.name)
        if directed and not self.undirected:
            return self.index, np.arange(count, dtype=np.int32)
        lacking = incoming.lacking_reverse(self.index, num_nodes)
        total = count + np.count_nonzero(lacking)
        incoming.check_edge_count(total, self.table.name)
        index = np.empty((2, total), self.index.dtype)
        origins = np.arange(total, dtype=np.int32)
        index[:, :count] = self.index
        index[0, count:], index[1, count:] = index[1, :count][lacking], index[0, :count][lacking]
        origins[count:] = origins[:count][lacking]
        cache.release(self.index)
        return index, origins


def read_ids(table: Table, column: str) -> pl.Series:
    """The column as exact text, checked to name each row once."""
    ids = table[column]
    table.reject(ids.is_null(), column, "cannot be an id", "Give every node one.")
    table.reject_repeats(ids, column, "id")
    if name_key(ids[-1]) in _TOTALS:
        raise InputError(
            f"{table.place(len(ids) - 1, column)}: {ids[-1]!r} looks like a row of totals. "
            "Delete the row, or if it is a node, move it up."
        )
    return ids


def read_edges(
    source: Source,
    ids: pl.Series,
    *,
    columns: Sequence[str] | None = None,
    usual: Sequence[str] | None = None,
    encoding: str = "utf-8",
    loosely: bool = False,
    id: str | None = None,
) -> Edges:
    """The edges between `ids`.

    In a list, the ends are `columns` if given; else `usual` or source and target, if the table has
    them; else the likeliest two. `loosely` matches ids as column names are matched. In a graph
    file, `id` is the attribute that names the nodes, if they have it.
    """
    if columns is not None and (isinstance(columns, str) or len(columns) != 2):
        raise InputError("--edge-columns takes two names: the source column and the target column.")
    pairs = [pair for pair in (columns, usual, _ENDS) if pair]
    expected = {name_key(name) for pair in pairs for name in pair}

    def is_data(row: list[str]) -> bool:
        if sum(name_key(cell) in expected for cell in row) >= 2:
            return False
        wide = len(row) >= min(len(ids), _WIDEST_BARE_LIST + 1)
        numbered = "".join(row[:2]).isdigit() and holds_numbers(ids)  # even if no node has them
        return (
            ids.is_in(row[:2]).any()
            or numbered
            or (wide and holds_numbers(pl.Series([*filter(None, row)])))
        )

    if graph_files.is_graph_file(source):
        if columns is not None:
            log.warning(f"--edge-columns is not used, since {source} says what its edges join.")
        table, undirected = graph_files.read_edge_table(source, id)
        return replace(_listed(table, list(_ENDS), ids), undirected=undirected)
    comments = "".join(mark for mark in "#%" if not ids.str.starts_with(mark).any())
    table = open_table(
        source,
        encoding=encoding,
        expected=expected,
        is_data=is_data,
        comments=comments,
        quote_records=True,
        may_be_empty=True,
        row_bytes=room.DIRECTED_EDGE,
    )
    named = next((pair for pair in pairs if all(table.find(name) for name in pair)), None)
    bare = not table.other_columns([])
    if columns is None and (named is None or bare) and (matrix := _from_matrix(table, ids, bare)):
        return matrix
    ends = [table.require(name) for name in columns or named or _likely_ends(table, ids)]
    if len(set(ends)) < 2:
        raise InputError(f"{table.name} needs two columns: the source and the target of each edge.")
    if bare and len(table.columns) == _WIDEST_BARE_LIST and unnamed(2) not in ends:
        table = _with_attributes(table)
    elif bare and len(table.columns) > _WIDEST_BARE_LIST and columns is None:
        raise InputError(
            f"{table.name} has {counted(len(table), 'row')} of {len(table.columns):,} cells. An "
            f"adjacency matrix would need {len(ids):,} rows and columns, labelled with the ids or "
            "not at all, and a list of edges this wide needs the header source,target."
        )
    if loosely:
        table = _respelled(table, ends, ids)
    if len(table) == 0:
        log.warning(f"{table.name} has a header but no edges, so every node stands alone.")
    return _listed(table, ends, ids)


def _likely_ends(table: Table, ids: pl.Series) -> Sequence[str]:
    """A pair with well-known names, or else the first two columns that are not weights."""
    names = [n for n in table.other_columns([]) or table.columns if not _INDEX.fullmatch(n)]
    known = next((pair for pair in _OTHER_ENDS if all(map(table.find, pair))), None)
    if not table.other_columns([]) or len(names) < 2:
        return names[:2]
    others = [name for name in names if name_key(name) != WEIGHT]
    if known is None and len(others) > 2 and name_key(others[0]) in ("id", "edgeid"):
        third = next(table.parts(others[2]))
        if len(third) and third.is_in(ids.implode()).all():
            raise InputError(
                f"{table.name}: any two of {listing(others[:3])} could be the ends of the edges. "
                "Name them with --edge-columns."
            )
    source, target = map(table.require, known or (others if len(others) > 1 else names)[:2])
    log.info(f"{table.name}: the edges lead from column {source!r} to column {target!r}.")
    return source, target


def _with_attributes(table: Table) -> Table:
    """A list of three columns without a header, whose last is a weight or NetworkX's records."""
    *ends, last = table.columns
    if not records.holds_records(table, last):
        return table.renamed([*ends, WEIGHT])
    if all((part == "{}").all() for part in table.parts(last)):
        return table.renamed(ends)
    columns = {end: table[end] for end in ends}
    return replace(table, columns=columns | records.read_records(table, last) | columns)


def _speller(ids: pl.Series) -> Callable[[str | None], str | None]:
    """From a name to the id that it would match as a column's name, or else to itself."""
    headers = Table("The nodes", dict.fromkeys(ids, ids), np.arange(len(ids)))
    return lambda name: name and (headers.find(name) or name)


def _respelled(table: Table, columns: Sequence[str], ids: pl.Series) -> Table:
    """The table with the ids' own spelling in `columns`, wherever only one id can be meant."""
    spell, respelled = _speller(ids), {}
    for column in columns:
        cells = table[column].drop_nulls().unique()
        respelled[column] = table[column].replace({cell: spell(cell) for cell in cells})
    return replace(table, columns={**table.columns, **respelled}, digest=None)


def _listed(table: Table, ends: list[str], ids: pl.Series) -> Edges:
    def build() -> cache.Pieces:
        lookup = Lookup(ids)
        progress = Progress(f"Matching the ids in {table.name}", "ends", 2 * len(table))
        for end in ends:
            for positions in _positions(table, end, lookup):
                yield "ends", positions
                progress.advance(len(positions))

    prepared = cache.prepare(table.digest and ["ends", table.digest, ends, _digest(ids)], build)
    index = prepared.arrays["ends"].reshape(2, len(table))
    return Edges(index, table, ends, digest=table.digest and prepared.digest)


def _digest(ids: pl.Series) -> list[str]:
    text = np.frombuffer(ids.str.join("").item().encode(), np.uint8)
    return [cache.array_digest(array) for array in (text, ids.str.len_bytes().to_numpy())]


def _positions(table: Table, column: str, lookup: Lookup) -> Iterator[np.ndarray]:
    for positions in map(lookup, table.parts(column)):
        if (positions < 0).any():
            unknown = np.concatenate([lookup(part) < 0 for part in table.parts(column)])
            advice = "Ids are compared as text, so 7, 007 and 7.0 differ."
            table.reject(pl.Series(unknown), column, "is not the id of a node", advice)
        yield positions


def _from_matrix(table: Table, ids: pl.Series, bare: bool) -> Edges | None:
    """The edges, if the table is square: the cell in row i and column j leads from i to j.

    Rows and columns go by their labels where they have them, and else in the order of `ids`.
    """
    size, names = len(ids), list(table.columns)
    labelled_rows = len(names) == size + 1
    skipped = int(bare and len(table) == size + 1)  # a header of ids passes for data
    if len(names) - labelled_rows != size or len(table) - skipped != size:
        return None
    value_columns = names[labelled_rows:]
    header = [table[name][0] if skipped else name for name in value_columns]
    labelled_columns = skipped or not bare
    if labelled_columns:
        header = list(map(_speller(ids), header))
        if set(header) != set(ids):
            return None
    body = table.take(np.arange(skipped, len(table)))
    if not all(holds_numbers(body[name]) for name in value_columns):
        return None
    narrow = bare and len(names) <= _WIDEST_BARE_LIST
    if narrow and all(table[name].is_in(ids.implode()).all() for name in names[:2]):
        raise InputError(
            f"{table.name} could be a list of edges or an adjacency matrix. "
            "Write it as a list under the header source,target."
        )
    place = {id: position for position, id in enumerate(ids)}
    targets = np.array([place[id] for id in header]) if labelled_columns else None
    sources = None
    if labelled_rows:
        body.reject_repeats(body[names[0]], names[0], "id")
        sources = np.concatenate([*_positions(body, names[0], Lookup(ids))])
    order = next(known for known in (sources, targets, np.arange(size)) if known is not None)
    weights = np.nan_to_num(np.column_stack([read_numbers(body, name) for name in value_columns]))
    row, column = weights.nonzero()
    log.info(f"{table.name}: an adjacency matrix with {counted(len(row), 'edge')}.")
    index = np.stack([order[row], (order if targets is None else targets)[column]])
    cells = {WEIGHT: pl.Series(weights[row, column]).cast(pl.String)}
    return Edges(index, Table(table.name, cells, body.lines[row], ","), [])
