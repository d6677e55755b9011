import gzip
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from edgewise.data.errors import InputError
from edgewise.data.numbers import read_numbers
from edgewise.data.reading import read_table

CLEAN = "id,size,label\n007,1.5,café\n7,-2,b\nNA,,b\n"


def read(tmp_path, content, name="t.csv", **options):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(path, **options)


def assert_clean(table):
    assert table["id"].to_list() == ["007", "7", "NA"]
    assert table["label"].to_list() == ["café", "b", "b"]
    np.testing.assert_array_equal(read_numbers(table, "size"), [1.5, -2, np.nan])


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("1.5", '"1,5"'),
        CLEAN.replace("-", "−"),
        CLEAN.replace("NA,,", "NA,NA,"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n7", "\n\n,,\n  \n7"),
        CLEAN.replace("id,size,label", " ID ,Size, LABEL"),
        "Survey, spring\n\n" + CLEAN,
        "Survey,,\n,,\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
    ],
)
def test_ways_of_saving_give_the_clean_result(tmp_path, content):
    assert_clean(read(tmp_path, content, expected=["label"]))


def test_gzip_parquet_and_frames(tmp_path):
    assert_clean(read(tmp_path, gzip.compress(CLEAN.encode()), "t.csv.GZ"))
    columns = {"id": ["007", "7", "NA"], "size": [1.5, -2.0, np.nan], "label": ["café", "b", "b"]}
    pl.DataFrame(columns).write_parquet(tmp_path / "t.parquet")
    for source in (columns, pl.DataFrame(columns), tmp_path / "t.parquet"):
        assert_clean(read_table(source))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(tmp_path, encoding):
    with pytest.raises(InputError, match="--encoding"):
        read(tmp_path, CLEAN.encode(encoding))
    assert_clean(read(tmp_path, CLEAN.encode(encoding), encoding=encoding))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        ("a,b\n1,2\n\n3\n4,5\n", r"t\.csv, line 4, column 2: the row has 1 cell "),
        ("a,b\n1,2\n3,4,5\n", "line 3, column 3: the row has 3 cells"),
        ("a,b\n1,2,3\n4,5,6\n", "line 2, column 3: the row has 3 cells"),
        ('a,b\n1,"2\n3,4\n', "line 2: .* quotation mark"),
        ("a,b,a\n1,2,3\n", "columns 1 and 3 are both called 'a'"),
    ],
)
def test_broken_tables(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, expected=["a"])


def test_unreadable_files(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="Cannot read"):
        read(tmp_path, gzip.compress(CLEAN.encode())[:-12], "t.csv.gz")
    with pytest.raises(InputError, match="Cannot read"):
        read(tmp_path, CLEAN, "t.parquet")
    with pytest.raises(InputError, match="not the name of an encoding"):
        read(tmp_path, CLEAN, encoding="klingon")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b\n1,"two\nlines"\n\nten,x\n', "line 5, column 'a': 'ten' is not a number"),
        ("a,b\n1,x\ninf,x\n", "line 3, column 'a': 'inf' is not finite"),
        ("a\tb\n1,234\tx\n17\tx\n", "line 2, .* decimal comma or a thousands separator"),
        ("a;b\n1.234;0,5\n17;1\n", "line 2, .* thousands separator"),
        ("a;b\n1.5;x\n2,5;x\n", "line 3, .* one decimal mark"),
    ],
)
def test_doubtful_numbers_are_refused_with_their_place(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_numbers(read(tmp_path, content), "a")


def test_rows_keep_their_place_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("edgewise.data.delimited._LONGEST_BLOCK", 25)
    table = read(tmp_path, "a,b,c\n" + "".join(f"{i},x,{-i}\n" for i in range(100)))
    np.testing.assert_array_equal(read_numbers(table, "c"), -np.arange(100))
    np.testing.assert_array_equal(table.lines, np.arange(2, 102))


def test_a_name_that_fits_two_columns_must_be_exact():
    table = read_table({"Size": [1], "size": [2]})
    assert table["size"].item() == "2"
    with pytest.raises(InputError, match="could mean"):
        table["SIZE"]


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        (",a\n2024-01-01,1.5\n2024-01-02,2.5\n", ["column 1", "a"]),
        ("time,a,,b\n1,2,,3\n2,3,checked,4\n", ["time", "a", "column 3", "b"]),
        ("Speeds\n701,702\n1.5,2\n2.5,3\n", ["701", "702"]),
        ('smiles\n""\n\n \nCC\n', ["smiles"]),
    ],
)
def test_no_header_or_row_is_lost(tmp_path, content, columns):
    table = read(tmp_path, content)
    assert (list(table.columns), len(table)) == (columns, 2)


@pytest.mark.parametrize("content", ["temp\n20,1\n21,5\n", "a\n2024-01-01,1.5\n2024-01-02,2\n"])
def test_data_is_not_taken_for_the_header(tmp_path, content):
    with pytest.raises(InputError, match=r"line 2: .* is data"):
        read(tmp_path, content)


class Frame:
    """As much of a pandas data frame as reading it needs."""

    def __init__(self, name, index, **columns):
        self.index = SimpleNamespace(names=[name], get_level_values=lambda level: index)
        self.columns, self.items, self.isna = columns, columns.items, None


class Dates(list):
    year = None


@pytest.mark.parametrize(
    ("name", "index", "columns"),
    [
        ("id", ["a"], ["id", "x"]),
        (None, Dates(["2024-01-01"]), ["column 1", "x"]),
        (None, [0], ["x"]),
        ("x", [1], ["x"]),
    ],
)
def test_an_index_with_a_name_or_dates_is_a_column(name, index, columns):
    assert list(read_table(Frame(name, index, x=[1])).columns) == columns


def test_cells_that_are_not_text(caplog):
    frame = pl.DataFrame({"bits": [[1, 0]], "raw": [b"\xff"], "took": [timedelta(minutes=1)]})
    table = read_table(frame)
    assert list(table.columns) == ["took"] and read_numbers(table, "took") == [60]
    assert "'bits'" in caplog.text and "'raw'" in caplog.text
    assert read_table({"y": ["a", float("nan"), "nan"]})["y"].to_list() == ["a", None, "nan"]
