import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal, assert_series_equal
from rdkit import Chem

import edgewise as ew
from edgewise.data.errors import InputError
from edgewise.data.molecules import scaffold

ENDS = ["O", "N", "Cl", "C(=O)O", "c1ccccc1", "S", "F", "OC"]


@pytest.fixture(scope="module")
def molecules():
    rows = [
        {
            "Name": f"compound {length} {end}",
            "SMILES": "C" * length + end,
            "length": 100.5 + length,
            "oxygen": None if length % 4 == 0 else ("yes" if "O" in end else "no"),
        }
        for length in range(1, 13)
        for end in ENDS
    ]
    return pl.DataFrame([*rows, {**rows[0], "SMILES": "C1CC"}])


@pytest.fixture(scope="module")
def model(molecules):
    return ew.train_graphs(molecules, epochs=25)


def test_mixed_targets_with_blanks_are_learnt(model):
    assert [(t.name, t.task) for t in model.targets] == [
        ("length", "regression"),
        ("oxygen", "classification"),
    ]
    scores = model.training["scores"]["test"]
    assert scores["rmse"] < scores["baseline"]["rmse"] / 3
    assert scores["accuracy"] == 1


def test_a_bad_row_keeps_its_place(model, caplog):
    smiles = ["CCO", "oops", None, "[Na+].[Cl-]", "[U]", "OCC"]
    predictions = model.predict({"smiles": smiles})
    assert predictions["SMILES"].to_list() == smiles
    bad = [False, True, True, False, False, False]
    assert predictions["error"].is_not_null().to_list() == bad
    assert predictions["oxygen"].is_null().to_list() == bad
    assert predictions["length"][0] == pytest.approx(predictions["length"][5], abs=1e-4)
    assert "row 2, column 'smiles': 'oops'" in caplog.text
    assert "2 of 6" in caplog.text


@pytest.mark.parametrize("smiles", ["CCO", "C", "oops"])
def test_a_prediction_does_not_depend_on_the_other_rows(model, smiles):
    together = model.predict({"smiles": ["c1ccccc1CCN", smiles]})
    assert_frame_equal(model.predict({"smiles": [smiles]}), together[1], abs_tol=1e-4)


def test_evaluate_knows_a_training_molecule_in_another_spelling(model):
    assert "CCCCCO" in model.rows["train"] + model.rows["val"]
    scores = model.evaluate({"smiles": ["OCCCCC", "CCBr"], "length": [105.5, 102.5]})
    assert scores["rows"] == 1
    with pytest.raises(InputError, match="--split all"):
        model.evaluate({"smiles": ["OCCCCC"], "length": [105.5]})


def test_a_repeated_molecule_is_in_one_split(molecules):
    model = ew.train_graphs(pl.concat([molecules] * 2), target="length", epochs=1)
    keys = [key for part in model.rows.values() for key in part]
    assert len(keys) == len(set(keys)) == 96


def test_a_saved_model_predicts_the_same(model, molecules, tmp_path):
    model.save(tmp_path)
    loaded = ew.load(tmp_path)
    assert loaded.predict(molecules).equals(model.predict(molecules))
    assert loaded.evaluate(molecules) == model.evaluate(molecules)


def test_an_ensemble_predicts_the_mean_and_spread_of_its_members(molecules, tmp_path):
    ew.train_graphs(molecules, epochs=1, ensemble=2, out=tmp_path)
    model = ew.load(tmp_path)
    found = model.predict(molecules)
    first, second = (replace(model, networks=model.networks[i : i + 1]) for i in range(2))
    a, b = first.predict(molecules), second.predict(molecules)
    assert a.equals(ew.train_graphs(molecules, epochs=1).predict(molecules))
    assert_series_equal(found["length"], (a["length"] + b["length"]) / 2)
    for spread, column in (("length_std", "length"), ("oxygen_std", "oxygen_p_no")):
        assert_series_equal(found[spread], (a[column] - b[column]).abs() / 2, check_names=False)
    assert found["length_std"].min() > 0


def test_embeddings_are_what_the_last_layer_reads(model):
    found = model.predict({"smiles": ["oops", "CCO"]}, embeddings=True)
    vectors = found.select("^embedding_.*$")
    assert set(vectors.row(0)) == {None} and found.columns[-1] == "error"
    output, length = model.networks[0].head(torch.tensor(vectors.row(1))), model.targets[0]
    assert found["length"][1] == pytest.approx(output[0].item() * length.scale + length.mean)
    assert model.predict({"smiles": ["oops"]}, embeddings=True).columns == found.columns


def test_fine_tuning_starts_from_the_saved_model(model, molecules, tmp_path):
    model.save(tmp_path)
    tuned = ew.train_graphs(molecules, epochs=1, seed=5, fine_tune=tmp_path)
    scores = tuned.training["scores"]["test"]
    assert scores["rmse"] < scores["baseline"]["rmse"] / 3
    assert tuned.rows == model.rows  # another seed must not test on what the parent learnt

    long = molecules.filter(pl.col("length") > 106)  # another mean and scale, and one target
    tuned = ew.train_graphs(long, target="length", epochs=1, fine_tune=tmp_path)
    assert tuned.targets[0].mean > model.targets[0].mean + 2
    assert tuned.evaluate(long, split="all")["rmse"] < 1

    other = molecules.select("SMILES", size=pl.col("length") + 100)
    assert ew.train_graphs(other, epochs=1, fine_tune=tmp_path).targets[0].mean > 200
    with pytest.raises(InputError, match="a model of molecules, not of series"):
        ew.train_series({"a": [1, 2]}, fine_tune=tmp_path)


def test_a_scaffold_is_in_one_split():
    rings = [f"C1{'C' * size}1" for size in range(2, 22)]
    smiles = [tail + ring for ring in rings for tail in ("C", "O", "N")]
    table = {"smiles": smiles, "y": [len(text) + 0.5 for text in smiles]}
    model = ew.train_graphs(table, epochs=1, split="scaffold")
    parts = [{scaffold(key) for key in keys} for keys in model.rows.values()]
    assert [len(part) for part in parts] == [16, 2, 2] and len(set.union(*parts)) == 20


def test_an_sdf_file_gives_the_result_of_its_smiles(model, tmp_path):
    smiles = ["C[C@H](N)C(=O)O", "C/C=C/F", "[Cl-].[Na+]"]
    blocks = [Chem.MolToMolBlock(Chem.AddHs(Chem.MolFromSmiles(text))) for text in smiles]
    impossible = Chem.MolToMolBlock(Chem.MolFromSmiles("CF(C)C", sanitize=False))
    records = [f"{block}>  <length>\n101.5\n\n$$$$\n" for block in [*blocks, impossible, "x\n"]]
    (path := tmp_path / "m.sdf").write_text("".join(records), newline="\r\n")
    found = model.predict(path)
    assert_frame_equal(found[:3].drop("Name"), model.predict({"smiles": smiles}), abs_tol=1e-4)
    assert "valence" in found["error"][3] and "no structure" in found["error"][4]
    assert model.evaluate(path)["rows"] == 3


def test_a_tu_folder_is_learnt(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/rings", tmp_path / "rings")
    model = ew.train_graphs(folder)
    predictions = model.predict(folder)
    assert predictions["id"].to_list() == [str(number) for number in range(1, 21)]
    assert predictions["label"].to_list() == ["-1", "1"] * 10
    with (folder / "rings_A.txt").open("a") as file:
        file.write("1, 50\n")
    with pytest.raises(InputError, match=r"rings_A.txt, line \d+.*'50' is a node of another graph"):
        model.predict(folder)


def test_the_id_is_found_by_name(molecules, model):
    assert model.predict(molecules).columns[:2] == ["Name", "SMILES"]


def test_options_may_come_from_numpy(molecules, tmp_path):
    targets = np.array(["length", "oxygen"])
    ew.train_graphs(molecules, target=targets, epochs=np.int64(1), seed=np.int64(1)).save(tmp_path)
    with pytest.raises(InputError, match="whole number"):
        ew.train_graphs(molecules, epochs=1.5)


def test_a_huge_label_is_refused(molecules):
    with pytest.raises(InputError, match=r"row 4, column 'length': .* too large"):
        ew.train_graphs(molecules.with_columns(molecules["length"].clone().scatter(3, 1e200)))
