import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import edgewise as ew
from edgewise.data.errors import InputError
from edgewise.training import checkpoint
from edgewise.training.checkpoint import CHECKPOINT

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def save_every_epoch_and_draw_nothing(monkeypatch):
    monkeypatch.setattr(checkpoint.Checkpoint, "due", lambda self: True)
    monkeypatch.setattr("edgewise.report.plots.png", lambda figure: b"")


def nodes(out, table=FIXTURES / "nodes.csv", **options):
    options = {"target": "kind", "epochs": 3, **options}
    return ew.train_nodes(table, edges=FIXTURES / "edges.csv", out=out, **options)


def molecules(out, **options):
    return ew.train_graphs(FIXTURES / "molecules.csv", out=out, epochs=3, **options)


def series(out, **options):
    edges = FIXTURES / "roads.csv"
    return ew.train_series(FIXTURES / "signal.csv", edges=edges, out=out, epochs=3, **options)


def weights(folder):
    (path,) = folder.glob("weights-*")
    return path.read_bytes()


def interrupt(train, out, after, **options):
    seen = []

    def on_epoch(epoch):
        seen.append(epoch)
        if len(seen) == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(out, on_epoch=on_epoch, **options)


@pytest.mark.parametrize(
    ("train", "options", "after", "left"),
    [
        (nodes, {"ensemble": 2}, 4, 5),
        (nodes, {"model": "gat", "ensemble": 2}, 4, 2),
        (molecules, {"precision": "float16"}, 1, 2),
        (series, {"precision": "bfloat16"}, 2, 1),
    ],
)
def test_an_interrupted_run_ends_with_the_same_weights(tmp_path, train, options, after, left):
    whole = train(tmp_path / "whole", **options)
    interrupt(train, tmp_path / "broken", after, **options)
    epochs = []
    resumed = train(tmp_path / "broken", resume=True, on_epoch=epochs.append, **options)
    assert len(epochs) == left
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")
    assert resumed.training == whole.training
    assert not (tmp_path / "broken" / CHECKPOINT).exists()


@pytest.mark.parametrize("writes", range(7))  # three epochs, weights, rows, model.json, report
def test_a_disk_that_fills_at_any_write(tmp_path, monkeypatch, writes):
    nodes(tmp_path / "whole", model="smoother")
    room = iter(range(writes))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        nodes(tmp_path / "full", model="smoother")
    nodes(tmp_path / "full", model="smoother", resume=True)
    assert sorted(os.listdir(tmp_path / "full")) == sorted(os.listdir(tmp_path / "whole"))  # noqa: PTH208


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs POSIX signals")
def test_a_killed_process(tmp_path):
    script = (
        "import os, sys, edgewise as ew;"
        "ew.train_nodes('nodes.csv', edges='edges.csv', target='kind', epochs=3, model='smoother',"
        "out=sys.argv[1], on_epoch=lambda epoch: epoch.number == 2 and os.kill(os.getpid(), 9))"
    )
    killed = subprocess.run([sys.executable, "-c", script, tmp_path / "killed"], cwd=FIXTURES)
    assert killed.returncode == -signal.SIGKILL and (tmp_path / "killed" / CHECKPOINT).exists()
    for name in ("killed", "whole"):
        nodes(tmp_path / name, model="smoother", resume=True)
    assert weights(tmp_path / "killed") == weights(tmp_path / "whole")


def test_an_unfinished_run_is_neither_lost_nor_mixed_with_another(tmp_path):
    interrupt(nodes, tmp_path, 1)
    changed = pl.read_csv(FIXTURES / "nodes.csv", infer_schema=False).with_columns(
        size=pl.col("mass")
    )
    for options, message in [
        ({}, "holds an unfinished run"),
        ({"resume": True, "seed": 1}, "differs from this one in --seed"),
        ({"resume": True, "table": changed}, "in the data"),
    ]:
        with pytest.raises(InputError, match=message):
            nodes(tmp_path, **options)
    path = tmp_path / CHECKPOINT
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="truncated"):
        nodes(tmp_path, resume=True)


def test_resuming_replaces_a_model_only_if_the_run_was_allowed_to(tmp_path):
    nodes(tmp_path, model="smoother")
    first = weights(tmp_path)
    nodes(tmp_path, model="smoother", resume=True, on_epoch=pytest.fail)
    with pytest.raises(InputError, match="already holds a model"):
        nodes(tmp_path, model="smoother", resume=True, seed=1)
    interrupt(nodes, tmp_path, 1, model="smoother", seed=1, overwrite=True)
    assert weights(tmp_path) == first
    nodes(tmp_path, model="smoother", resume=True, seed=1)
    assert weights(tmp_path) != first


def test_someone_elses_report_is_not_replaced(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="not written by edgewise"):
        nodes(tmp_path, overwrite=True)


def test_another_id_is_another_run(tmp_path):
    table = pl.read_csv(FIXTURES / "molecules.csv").with_row_index("code")
    ew.train_graphs(table, target="weight", epochs=1, out=tmp_path)
    with pytest.raises(InputError, match="already holds a model"):
        ew.train_graphs(table, target="weight", epochs=1, out=tmp_path, id="code", resume=True)


def test_the_model_outlives_a_failed_report(tmp_path, monkeypatch):
    monkeypatch.setattr("edgewise.tasks.fitting.training_page", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        molecules(tmp_path)
    assert ew.load(tmp_path).targets
