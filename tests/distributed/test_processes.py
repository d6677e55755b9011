"""Two processes on loopback. Starting them is slow, so one launch serves many tests."""

import json
import os
import socket
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import pytest
import torch

from edgewise.cli import main
from edgewise.data.errors import InputError
from edgewise.training import launch

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface"),
    pytest.mark.xdist_group("torchrun"),
]

WORKER = Path(__file__).with_name("worker.py")
MOLECULES = Path(__file__).parents[1] / "fixtures/molecules.csv"
COMMAND = ["train", "graphs", MOLECULES, "--target", "weight", "--epochs", "3", "-o", "restarted"]
PATIENCE = 900  # seconds, after which a launch counts as hung


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    """The folders of two launchers, each of which stands for a machine with a disk of its own."""
    folders = [tmp_path_factory.mktemp("machine") for _ in range(2)]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"]
    torchrun += [
        "--master-addr=127.0.0.1",
        "--local-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    launchers = []
    try:
        for rank, folder in enumerate(folders):
            words = [*torchrun, f"--node-rank={rank}", WORKER, *COMMAND]
            with (folder / "log").open("w") as log:
                options = {"env": os.environ | settings, "stdout": log, "stderr": log}
                launchers.append(subprocess.Popen(words, cwd=folder, **options))
        codes = [launcher.wait(PATIENCE) for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.terminate()
            launcher.wait()
    assert not any(codes), "\n".join((folder / "log").read_text() for folder in folders)
    return folders


@pytest.fixture(scope="module")
def found(machines):
    first, second = (json.loads((folder / "found.json").read_text()) for folder in machines)
    return {case: (first[case], second[case]) for case in first}


def numbers(tree):
    if isinstance(tree, dict | list):
        branches = tree.values() if isinstance(tree, dict) else tree
        return [number for branch in branches for number in numbers(branch)]
    return [tree] if isinstance(tree, int | float) else []


@pytest.mark.parametrize(
    "case", ["toy", "molecules", "one atom", "tiny batches", "series", "whole graph", "sampled"]
)
def test_gradients_and_scores_are_those_of_one_process(found, case):
    for process in found[case]:
        # Normalising a batch of two rows magnifies rounding.
        bound = 1e-3 if case == "one atom" else 1e-4
        assert len(process["gradients"]) >= 2 and max(process["gradients"]) < bound
        assert process["buffers"] < 1e-5
        assert process["unused"][0] == process["unused"][1]
        shared, alone = map(numbers, process["records"])
        assert shared == pytest.approx(alone, rel=1e-4, abs=2e-5)


def test_each_row_is_computed_once_and_dropout_differs(found):
    first, second = found["shares"]
    assert sorted(first["built"] + second["built"]) == list(range(10))
    assert (len(first["built"]), len(second["built"])) == (4 + 2, 3 + 1)
    assert first["masks"] != second["masks"]


def test_one_process_writes_and_prints(found, machines):
    first, second = found["command"]
    assert first["code"] == 0 and "RMSE" in first["out"] and "in 2 processes" in first["err"]
    assert second == {"out": "", "err": "", "code": 0}
    assert (machines[0] / "unbroken/model.json").exists()
    assert {path.name for path in machines[1].iterdir()} == {"found.json", "log"}
    lines = (machines[1] / "log").read_text().splitlines()
    # After the workers have exited, this launcher may log that the first one's store has closed.
    lines = takewhile(lambda line: "TCPStore.cpp" not in line, lines)
    assert all("torch/distributed/elastic" in line for line in lines)


def test_resuming_needs_no_shared_disk(found):
    first, second = found["resuming"]
    assert first["broken"] == (
        "ConnectionAbortedError: Process 1 stopped: ZeroDivisionError: of the user's"
    )
    assert second["broken"] == "ZeroDivisionError: of the user's"
    for process in (first, second):
        assert "holds an unfinished run" in process["unasked"]
        assert process["resumed"] == process["finished"] == process["whole"] == first["whole"]
        assert process["epochs"] == 1


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("both", "'absent'"),
        ("file", "absent.csv"),
        ("data", "Process 1 differs from process 0 in the data."),
        ("flag", "Process 1 differs from process 0 in --epochs"),
        ("disk", "No space left"),
    ],
)
def test_a_mistake_anywhere_stops_every_process(found, case, message):
    for process in found["mistakes"]:
        assert process[case].startswith("InputError") and message in process[case]


def test_a_mistyped_flag_gives_one_line_on_each_machine(found):
    for process in found["typo"]:
        assert process["code"] == 1 and process["err"].count("Error") == 1
        assert "--epoks" in process["err"]
    first, second = found["typo, second on a machine"]
    assert "--epoks" in first["err"] and second == {"out": "", "err": "", "code": 1}


def test_a_script_keeps_its_own_group(found):
    first, second = found["own group"]
    assert first["weights"] == second["weights"] == found["resuming"][0]["whole"]
    assert first["total"] == 2 and first["logged"] and not second["logged"]


def test_torchrun_restarts_a_killed_worker_from_the_checkpoint(machines):
    log = (machines[0] / "log").read_text()
    for words in ("Error: Lost touch", "Resuming after 1 epoch.", "Saved the model"):
        assert log.count(words) == 1
    (resumed,), (whole,) = (
        machines[0].glob(f"{out}/weights-*") for out in ("restarted", "unbroken")
    )
    assert resumed.read_bytes() == whole.read_bytes()


def test_each_process_takes_its_own_gpu(monkeypatch):
    taken = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    monkeypatch.setenv("LOCAL_RANK", "1")
    for name in ("cpu", "cuda", "cuda:0"):
        launch.take_local_gpu(torch.device(name))
    assert taken == [1, 0]
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(InputError, match="a GPU of its own"):
        launch.take_local_gpu(torch.device("cuda"))


def test_processes_can_be_told_to_train_separately(monkeypatch):
    for name, value in {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "", "MASTER_PORT": 0}.items():
        monkeypatch.setenv(name, str(value))
    assert launch.is_one_of_several()
    monkeypatch.setenv("EDGEWISE_DISTRIBUTED", "0")
    assert not launch.is_one_of_several()


@pytest.mark.parametrize(("rank", "shared", "runs"), [(0, 1, True), (1, 1, False), (1, 0, True)])
def test_other_commands_run_in_one_process(rank, shared, runs, monkeypatch, capsys):
    settings = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    settings |= {"TORCHELASTIC_RUN_ID": "none", "EDGEWISE_DISTRIBUTED": shared}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    main(["predict", str(MOLECULES.with_name("format-1") / "molecules"), str(MOLECULES)])
    printed = capsys.readouterr()
    assert bool(printed.out) == runs and ("leaves this command" in printed.err) != runs
