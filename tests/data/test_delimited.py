"""Reading in blocks gives what reading row by row gives: the same cells, lines and messages."""

import gzip
import random

import polars as pl
import pytest

from edgewise.data import delimited
from edgewise.data.errors import InputError
from edgewise.data.reading import read_parts, read_table

PLAIN = ["7", "007", "NA", "1.5", "é", "x^", "a#b", '"q"', '"a""b"', "seventeen letters"]
ODD = ["", " ", " 7", "7 ", '""', '" "', '"a{}b"', '"a\nb"', '"a\r\nb"', ' "q"', 'a"b', "\t", "\0"]
ODD += ["\u00a0", "\u00a0x", "x\v", "\x1f", "x\x1c", "\x85", "\u2028", "\ufeffx"]
ODD += ["#x", "'", "\\", "{{}}"]
BROKEN = ['"', '"q" ', '"q"x', "a{}b", "\r", "\n"]
BETWEEN = ["", "", " ", "{0}", "{0}{0}{0}", "# note", "#", "%", "\t", '""']


def table_text(rng):
    separator, width = rng.choice(",,;\t| "), rng.choice([1, 2, 2, 3, 5])
    ending = rng.choice(["\n", "\n", "\r\n", "\r", "\r\r\n"])
    tail, broken = separator * (rng.random() < 0.2), rng.choice([0, 0, 0.01])
    plain = [cell for cell in PLAIN[: rng.choice([4, None])] if separator not in cell]
    odd = rng.sample(ODD, 3)

    def cell():
        draw = rng.random()
        return rng.choice(BROKEN if draw < broken else odd if draw < 0.05 else plain)

    lines = [separator.join("abcde"[:width])] + [separator.join("1" * width) + tail] * 4
    for _ in range(40):
        if rng.random() < 0.05:
            lines.append(rng.choice(BETWEEN).format(separator))
        lines.append(separator.join(cell().format(separator) for _ in range(width)) + tail)
    return ending.join(lines) + ending * rng.randrange(3)


def outcome(path, **form):
    try:
        table = read_table(path, expected=["a"], **form)
    except InputError as error:
        return str(error)
    return {name: cells.to_list() for name, cells in table.columns.items()}, table.lines.tolist()


def test_blocks_agree_with_rows(tmp_path, monkeypatch):
    rng, path, plain = random.Random(0), tmp_path / "t.csv", delimited._plain
    monkeypatch.setattr("edgewise.data.reading._HEAD_LINES", 4)
    verdicts, refused = [], 0

    def watched(*arguments):
        verdicts.append(plain(*arguments))
        return verdicts[-1]

    for _ in range(100):
        path.write_bytes(table_text(rng).encode())
        form = rng.choice([{}, {"comments": "#%", "quote_records": True}])
        monkeypatch.setattr(delimited, "_plain", lambda *_: None)
        monkeypatch.setattr(delimited, "_LONGEST_BLOCK", 10_000)
        careful = outcome(path, **form)
        monkeypatch.setattr(delimited, "_plain", watched)
        monkeypatch.setattr(delimited, "_LONGEST_BLOCK", rng.randrange(20, 150))
        assert outcome(path, **form) == careful, path.read_bytes()
        refused += isinstance(careful, str)
    assert 10 < refused < 70
    assert 0.3 < sum(verdict is not None for verdict in verdicts) / len(verdicts) < 0.9


@pytest.mark.parametrize(
    "line", ["1,2\n", "1,2\r\n", '"1","a, b"\n', "1, 2\n", "1,2,\n", "1,\n", "1,2\n\n", "1,2\r\r\n"]
)
def test_usual_files_go_in_blocks(tmp_path, monkeypatch, line):
    gather, gathered = delimited.gather, []
    monkeypatch.setattr(delimited, "gather", lambda *given: gathered.append(1) or gather(*given))
    (path := tmp_path / "t.csv").write_bytes(("a,b\n" + line * 99).encode())
    assert len(read_table(path, expected=["a"])) == 99 and len(gathered) == 1


def test_an_endless_cell_is_refused_wherever_it_is(tmp_path):
    (path := tmp_path / "t.csv").write_text("a,b\n" + "1,2\n" * 99 + "1," + "x" * 200_000)
    with pytest.raises(InputError, match=r"line 101: .*field larger"):
        read_table(path)


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.parquet", "frame"])
@pytest.mark.parametrize("rows", [50, 70])
def test_parts_make_the_whole(tmp_path, monkeypatch, name, rows):
    monkeypatch.setattr(delimited, "_LONGEST_BLOCK", 300)
    monkeypatch.setattr("edgewise.data.reading._PARQUET_CELLS", 66)
    frame = pl.DataFrame({"a": range(200), "b": [None, "x"] * 100})
    frame.write_parquet(tmp_path / "t.parquet")
    frame.write_csv(tmp_path / "t.csv")
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(frame.write_csv().encode()))
    parts = list(read_parts(frame if name == "frame" else tmp_path / name, rows=rows))
    assert [len(part) for part in parts] == ([50] * 4 if rows == 50 else [70, 70, 60])
    assert pl.concat(pl.DataFrame(part.columns) for part in parts).equals(frame.cast(pl.String))
    first = 1 + ("csv" in name)
    assert [line for part in parts for line in part.lines] == list(range(first, first + 200))


def test_parquet_columns_that_are_not_text_are_left_out_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("edgewise.data.reading._PARQUET_CELLS", 4)
    columns = {"^a$": [b"x"] * 4, "raw": [b"x"] * 3 + [b"\xff"], "bits": [[1]] * 4}
    pl.DataFrame(columns).write_parquet(tmp_path / "t.parquet")
    table = read_table(tmp_path / "t.parquet")
    assert list(table.columns) == ["^a$"] and table["^a$"].to_list() == ["x"] * 4
    assert len(caplog.records) == 2
