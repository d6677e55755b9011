import json
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from edgewise.cli import main
from edgewise.tasks import demo

FIXTURES = Path(__file__).parents[1] / "fixtures"
NODES = "nodes.csv --edges edges.csv"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with the sample tables, and gives its status and output."""
    for table in FIXTURES.glob("*.csv"):
        shutil.copy(table, tmp_path)
    shutil.copytree(FIXTURES / "format-1/smoother", tmp_path / "saved")
    monkeypatch.chdir(tmp_path)

    def run(line):
        try:
            main(line.split())
        except SystemExit as exit:
            return exit.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run


def test_help_does_not_import_torch():
    script = (
        "import sys; from edgewise.cli import main; main(['train', 'nodes', '--help']);"
        "assert not {'torch', 'polars', 'rdkit'} & set(sys.modules)"
    )
    assert b"--edges" in subprocess.check_output([sys.executable, "-c", script])


def test_nodes_from_training_to_scores(run):
    status, out, err = run(f"train nodes {NODES} --target kind --ignore mass --epochs 2 -o m")
    assert status == 0
    assert "test kind" in out and "commonest class" in out
    assert "classification into 3 classes" in err and "epoch 2/2" in err

    status, out, err = run(f"predict m {NODES} -o out/p.csv")
    assert (status, out) == (0, "") and "apostrophe before 1 cell" in err
    ids = pl.read_csv("out/p.csv", infer_schema=False)["id"]
    assert ids.head(4).to_list() == ["007", "7", "NA", "'=A1"]

    scores = json.loads(run(f"evaluate m {NODES} --json")[1])
    assert 0 <= scores["accuracy"] <= 1 and scores["rows"] == 6


def test_graphs_with_predictions_on_stdout(run):
    assert run("train graphs molecules.csv --target weight ring --epochs 1 -o m")[0] == 0
    _, out, err = run("predict m molecules.csv")
    assert out.splitlines()[0] == "smiles,weight,ring,ring_p_no,ring_p_yes,error"
    assert len(out.splitlines()) == len(Path("molecules.csv").read_text().splitlines())
    assert "Cannot read 1 of" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"train nodes {NODES} --target kind -o saved", "already holds a model"),
        (f"train nodes {NODES} --target kind -o nodes.csv", "is a file"),
        ("train graphs absent.csv -o m", "absent.csv"),
        ("train graphs nodes.csv -o m", "--smiles"),
        ("predict saved nodes.csv", "--edges"),
        (f"predict saved {NODES} -o nodes.csv", "would be lost"),
        (f"predict saved {NODES} -o saved/model.json", "would be lost"),
        (f"predict saved {NODES} -o p.xlsx", "End it in .csv"),
        (f"predict . {NODES}", "not a model folder"),
        (f"train nodes {NODES} --target kind -o saved --resume", "already holds a model"),
        (f"train nodes {NODES} --target kind -o m --config absent.toml", "no such file"),
        ("train series signal.csv --split random -o m", "by time"),
        ("train series signal.csv --window 90 -o m", "needs 90"),
        (f"explain saved {NODES} --id nobody -o m", "no row 'nobody'"),
        (f"explain saved {NODES} --id 7 -o edges.csv", "would be lost"),
        ("demo -o saved", "already holds a model"),
    ],
)
def test_a_mistake_is_one_message(run, line, message):
    status, out, err = run(line)
    assert (status, out) == (1, "")
    assert err.count("Error:") == 1 and message in err.splitlines()[-1]
    assert not Path("m").exists()


def test_a_series_with_flags_from_a_file(run):
    Path("c.toml").write_text('epochs = 1\nhorizon = 5\nwindow = 4\nedges = "roads.csv"\n')
    status, out, err = run("train series signal.csv --config c.toml --horizon 2 -o m")
    assert status == 0 and "epoch 1/1" in err and "repeating the last reading" in out
    assert len(run("predict m signal.csv")[1].splitlines()) == 1 + 2
    assert json.loads(run("evaluate m signal.csv --json")[1])["rmse"] > 0
    assert run("explain m signal.csv --id north -o page.html")[0] == 0

    Path("c.toml").write_text("epoch = 1\n")
    status, _, err = run("train series signal.csv --config c.toml -o other")
    unwrapped = "".join(err.replace("│", "").split())  # the box may break a long path anywhere
    assert status != 0 and "epoch" in unwrapped and "c.toml" in unwrapped


def test_ctrl_c_is_one_message(run, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("edgewise.training.loop.infer", interrupt)
    status, out, err = run("train graphs molecules.csv -o m")
    assert (status, out) == (130, "") and "--resume" in err.splitlines()[-1]


def test_the_demo_runs_twice(run, monkeypatch):
    molecules = demo.read_molecules()
    assert molecules.drop_nulls().shape == (1017, 3)
    monkeypatch.setattr(demo, "read_molecules", lambda: molecules.gather_every(20))
    for _ in range(2):
        status, out, _ = run("demo --epochs 1")
        assert status == 0 and "predicting the mean" in out
    assert Path("edgewise-demo/predictions.png").read_bytes().startswith(b"\x89PNG")
    test = pl.read_csv("edgewise-demo/predictions.csv").filter(split="test")
    scores = json.loads(run("evaluate edgewise-demo edgewise-demo/molecules.csv --json")[1])
    assert scores["mae"] == pytest.approx((test["activity"] - test["measured"]).abs().mean())


@pytest.mark.parametrize("name", ["p.csv", "p.tsv.gz", "p.parquet"])
def test_earlier_predictions_are_replaced(run, name):
    Path(name).touch()
    for flags in ("--embeddings", "", ""):
        assert run(f"predict saved {NODES} {flags} -o {name}")[0] == 0


def test_a_users_file_is_replaced_only_when_asked(run):
    run(f"predict saved {NODES} -o p.csv")
    pl.read_csv("p.csv").with_columns(note=pl.lit("mine")).write_csv("p.csv")
    mine = Path("p.csv").read_text()
    for line in (f"predict saved {NODES} -o p.csv", f"explain saved {NODES} --id 7 -o p.csv"):
        Path("p.csv").write_text(mine)
        status, _, err = run(line)
        assert status == 1 and "--overwrite" in err and Path("p.csv").read_text() == mine
        assert run(f"{line} --overwrite")[0] == run(line)[0] == 0


@pytest.mark.parametrize("error", ["0.05", ""])
def test_measurements_with_error_bars_are_not_taken_for_predictions(run, error):
    shutil.copytree(FIXTURES / "format-1/molecules", "molecules")
    assert run("predict molecules molecules.csv -o p.csv")[0] == 0
    assert run("predict molecules molecules.csv -o p.csv")[0] == 0
    table = pl.read_csv("p.csv").drop_nulls("weight")
    table.with_columns(pl.col("weight").round(2), error=pl.lit(error)).write_csv("p.csv")
    assert "--overwrite" in run("predict molecules molecules.csv -o p.csv")[2]


def test_readings_are_not_taken_for_forecasts(run):
    shutil.copytree(FIXTURES / "format-1/series", "series")
    line = "predict series signal.csv -o f.csv"
    assert run(line)[0] == run(line)[0] == 0
    pl.read_csv("signal.csv").head(len(pl.read_csv("f.csv"))).write_csv("f.csv")
    assert run(line)[0] == 1


def test_the_demo_never_replaces_a_users_molecules(run):
    status, _, err = run("demo -o . --overwrite")
    assert status == 1 and "molecules.csv is not from a demo" in err


@pytest.mark.parametrize("text", ["[train]\nepochs = 1", "[graphs]\nepochs = 1", "epochs = "])
def test_no_flag_in_a_file_is_passed_over(run, text):
    Path("c.toml").write_text(text)
    status, _, err = run("train graphs molecules.csv --config c.toml -o m")
    assert status == 1 and "c.toml" in err


def test_the_suggested_command_works(run):
    Path("wide.csv").write_text(Path("molecules.csv").read_text(), encoding="utf-16")
    _, _, err = run("train graphs wide.csv --encoding utf-16 --epochs 1 -o m")
    assert run(err.splitlines()[-1].replace("edgewise", ""))[0] == 0
