"""Large files go through the cache, and give what small ones give."""

import os

import numpy as np
import polars as pl
import pytest
from scipy import sparse

from edgewise.data import cache, large_tables
from edgewise.data import features as tabular
from edgewise.data.edges import read_edges
from edgewise.data.errors import InputError
from edgewise.tasks.nodes.reading import read_for_training
from edgewise.tasks.settings import Settings

SIZE = 150


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEWISE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("EDGEWISE_CACHE_GB", raising=False)
    monkeypatch.setattr("edgewise.data.delimited._LONGEST_BLOCK", 2000)
    monkeypatch.setattr("edgewise.data.preparing._CELLS_AT_ONCE", 300)
    rng = np.random.default_rng(0)
    nodes = {
        "id": [f"n{i}" for i in range(SIZE)],
        "a": pl.Series(rng.normal(size=SIZE).round(3)).scatter([3, 90], None),
        "b": rng.normal(size=SIZE).round(3),
        "kind": [f"k{i % 70}" for i in range(SIZE - 1)] + ["new"],
        "day": range(SIZE),
        "y": rng.choice(["p", "q"], SIZE),
    }
    ends = rng.choice(nodes["id"], (2, 400))
    edges = {"source": ends[0], "target": ends[1], "w": rng.random(400).round(2)}
    pl.DataFrame(nodes).write_csv(tmp_path / "n.csv")
    pl.DataFrame(edges).with_columns(tie=pl.Series([*"xyz "] * 100)).write_csv(tmp_path / "e.csv")
    return tmp_path / "n.csv", tmp_path / "e.csv"


@pytest.fixture
def read(files, monkeypatch):
    def read(large, ignore=(), directed=False, **options):
        monkeypatch.setattr(large_tables, "_LARGE", 0 if large else 10**9)
        flags = {"targets": ["y"], "id": None, "edge_columns": None, "categorical": ()}
        flags |= {"ignore": ignore, "directed": directed, "encoding": "utf-8", "parent": None}
        return read_for_training(*files, **flags, settings=Settings(**options))

    return read


def plain(prepared):
    def dense(array):
        return (array.toarray() if sparse.issparse(array) else array).tolist()

    graphs = [[dense(array) for array in vars(period).values()] for period in prepared.periods]
    return graphs, prepared.ids.to_list(), prepared.content[0].tolist()


@pytest.mark.parametrize("ignore", [[], ["kind"]])
def test_the_arrays_are_those_of_the_tables(files, read, ignore):
    inputs, prepared, _ = read(True, ignore, time="day")
    edges = read_edges(files[1], prepared.ids)
    index, origins = edges.flowing(SIZE, directed=False)
    on_edges = tabular.encode_dense(edges.table, inputs.edge_columns)[origins]
    columns = tabular.encode_dense(prepared.table, inputs.columns)
    assert [len(period.rows) for period in prepared.periods] == [120, 135, 150]
    for period in prepared.periods:
        size = len(period.rows)
        kept = np.flatnonzero((index < size).all(axis=0))
        kept = kept[np.argsort(index[1, kept], kind="stable")]
        np.testing.assert_array_equal(period.sources, index[0, kept])
        np.testing.assert_array_equal(
            np.arange(size).repeat(np.diff(period.offsets)), index[1, kept]
        )
        np.testing.assert_array_equal(period.edge_features, on_edges[kept])
        degrees = np.log1p([np.bincount(end, minlength=size) for end in index[::-1, kept]]).T
        assert sparse.issparse(period.features) == (not ignore)
        features = period.features if ignore else period.features.toarray()
        np.testing.assert_allclose(features, np.hstack([columns[:size], degrees]), rtol=1e-6)
        assert not (period.features if ignore else period.features.data).flags.writeable


def test_small_files_leave_nothing_and_large_ones_are_prepared_once(read, monkeypatch, caplog):
    small = plain(read(False, time="day")[1])
    assert not cache.folder().exists()
    warnings = [*caplog.messages]
    assert sum("'new'" in warning for warning in warnings) == 1
    assert plain(read(True, time="day")[1]) == small
    monkeypatch.setattr(cache, "_write", None)
    caplog.clear()
    assert plain(read(True, time="day")[1]) == small
    assert caplog.messages == warnings


def test_predicting_uses_what_training_prepared(files, read, monkeypatch):
    inputs, prepared, _ = read(True)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_write", None)
        assert np.array_equal(inputs.read(*files, "utf-8").content, prepared.content)
    files[0].write_text(files[0].read_text().replace("id,a,b", "id,b,a"))
    assert not np.array_equal(inputs.read(*files, "utf-8").content, prepared.content)


@pytest.mark.parametrize(
    "change",
    [
        (0, ",k69,", ",k68,"),
        (0, "n100,", "n102,", "n101,", "n100,", "n102,", "n101,"),
        (1, "n100,", "n101,"),
        (1, ",x\n", ",y\n"),
        (1, "source,target", "target,source"),
        {"seed": 1},
        {"directed": True},
        {"ignore": ["w"]},
    ],
)
def test_nothing_stale_is_used(files, read, change):
    before = plain(read(True)[1])
    if isinstance(change, tuple):
        path, status = files[change[0]], files[change[0]].stat()
        text = path.read_text()
        for old, new in zip(change[1::2], change[2::2], strict=True):
            text = text.replace(old, new, 1)
        path.write_text(text)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        change = {}
    assert before != plain(read(True, **change)[1]) == plain(read(False, **change)[1])


@pytest.mark.parametrize(
    ("file", "added", "message"),
    [
        (0, "n7,1,1,k1,1,p\n", "line 152, column 'id': 'n7' is a duplicate of the id on line 9"),
        (0, "\nm,one,1,k1,1,p\n", "line 153, column 'a': 'one' is not a number"),
        (1, "n1,n2,1\n", "line 402, column 4: the row has 3 cells"),
        (1, "n1,N2,1,x\n" * 300, r"line 402, column 'target': 'N2' .*first of 300 such"),
    ],
)
def test_faults_in_large_files_are_located(files, read, file, added, message):
    files[file].write_text(files[file].read_text() + added)
    with pytest.raises(InputError, match=message):
        read(True)


def test_a_file_that_changes_while_it_is_read_is_refused(files, read, monkeypatch):
    scan = large_tables.scan_table

    def scan_changed(path, **form):
        path.write_text(path.read_text() + "\n")
        return scan(path, **form)

    monkeypatch.setattr(large_tables, "scan_table", scan_changed)
    with pytest.raises(InputError, match="changed while it was being read"):
        read(True)
    assert not list(cache.folder().glob("*/"))


@pytest.mark.parametrize(
    ("free", "message"), [(1000, r"the 1\d0 or so rows of .*n\.csv"), (20_000, "the 400 edges")]
)
def test_what_cannot_be_prepared_is_refused_unless_it_has_been(read, monkeypatch, free, message):
    with monkeypatch.context() as patch, pytest.raises(InputError, match=message):
        patch.setattr("edgewise.data.room.free_on_machine", lambda: free)
        read(True)
    read(True)
    monkeypatch.setattr("edgewise.data.room.free_on_machine", lambda: free)
    read(True)


def test_the_time_cannot_be_the_target(read):
    with pytest.raises(InputError, match="'y' is given two roles"):
        read(False, time="Y")
