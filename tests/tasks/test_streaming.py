"""`predict` reads, featurises and writes molecules a part at a time."""

import signal
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from rdkit import Chem

import edgewise as ew
from edgewise.cli import main
from edgewise.data.errors import InputError

SAVED = Path(__file__).parents[1] / "fixtures/format-1/molecules"
# In parts of 4: all unreadable, all readable, and mixed.
SMILES = ["x"] * 4 + ["CCO", "C", "c1ccccc1", "CCN"] + ["y", "CCCl", None] * 10


@pytest.fixture(scope="module")
def model():
    return ew.load(SAVED)


def in_parts(model, source, monkeypatch):
    monkeypatch.setattr("edgewise.tasks.graphs.inputs._PART", 4)
    return model.predict_parts(source, embeddings=True)


def test_parts_give_the_whole_table_and_its_messages(model, tmp_path, monkeypatch, caplog):
    pl.DataFrame({"smiles": SMILES, "other": 1}).write_csv(path := tmp_path / "m.csv")
    whole, said = model.predict(path, embeddings=True), caplog.messages
    caplog.clear()
    parts = list(in_parts(model, path, monkeypatch))
    assert [len(part) for part in parts] == [4] * 9 + [2]
    assert_frame_equal(pl.concat(parts), whole, abs_tol=1e-5)
    assert caplog.messages == said and len(said) == 21 and "24 of 38" in said[-1]


def test_a_part_comes_before_the_rest_is_featurised(model, monkeypatch, caplog):
    assert len(next(in_parts(model, {"smiles": SMILES[4:]}, monkeypatch))) == 4
    assert not caplog.messages


def test_an_id_that_only_late_records_have_is_in_every_part(model, tmp_path, monkeypatch, caplog):
    model = replace(model, inputs=replace(model.inputs, id="code"))
    block = Chem.MolToMolBlock(Chem.MolFromSmiles("CCO"))
    text = f"{block}$$$$\n" * 5 + f"{block}>  <Code>  (6)\nA\n\n$$$$\nbroken\n$$$$\n"
    (path := tmp_path / "m.sdf").write_text(text)
    found = pl.concat(in_parts(model, path, monkeypatch))
    assert found["code"].to_list() == [None] * 5 + ["A", None]
    assert "row 7" in caplog.text
    path.write_text("broken\n$$$$\n")
    with pytest.raises(InputError, match="holds no molecule"):
        model.predict(path)


def test_broken_or_nameless_records_cost_no_record_its_name(model, tmp_path, monkeypatch):
    model = replace(model, inputs=replace(model.inputs, id="name"))
    block = Chem.MolToMolBlock(Chem.MolFromSmiles("CCO"))
    broken = block.replace("  3  2  0", "  9  2  0")
    named = [f"{text}> <NAME>\n{n}\n\n$$$$\n" for n, text in enumerate([block, broken] * 3)]
    (path := tmp_path / "m.sdf").write_text("".join(named) + f"title{block}$$$$\n")
    expected = [*"012345", "title"]
    found = pl.concat(in_parts(model, path, monkeypatch))
    assert found["name"].to_list() == expected and found["error"].count() == 3
    assert model.inputs.read(path, None, "utf-8").names["name"].to_list() == expected


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_terminated_command_leaves_no_unfinished_file(tmp_path, monkeypatch, name):
    def parts(*_, **__):
        yield pl.DataFrame({"a": [1]})
        assert len([*tmp_path.iterdir()]) == 1 + name.endswith("parquet")
        signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)

    monkeypatch.setattr("edgewise.tasks.table_model.TableModel.predict_parts", parts)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        main(["predict", str(SAVED), "m.csv", "-o", str(tmp_path / name)])
    assert not [*tmp_path.iterdir()] and signal.getsignal(signal.SIGTERM) == before
