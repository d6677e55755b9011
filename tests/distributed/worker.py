"""What torchrun starts in these tests. It records what each case did, for the tests to judge."""

import contextlib
import io
import json
import logging
import os
import runpy
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
import torch
import torch.distributed as dist
from torch import nn

import edgewise as ew
from edgewise.cli import main
from edgewise.tasks.dataset import chunks
from edgewise.tasks.networks import Architecture
from edgewise.training import checkpoint, processes
from edgewise.training.loop import Batch, fit
from edgewise.training.schedule import Schedule
from edgewise.training.sharing import shares

RANK = int(os.environ["RANK"])
FIXTURES = Path(__file__).parents[1] / "fixtures"
MOLECULES = pl.read_csv(FIXTURES / "molecules.csv")
# Methane is one node and no edge, so a share of it alone has no statistics of its own.
FEW = pl.DataFrame({"smiles": ["C", "CCO", "CCN", "CCCl"], "weight": [16.0, 46.1, 45.1, 64.5]})


def nodes(**options):
    options = {"target": ["kind", "mass"], "epochs": 2, **options}
    return ew.train_nodes(FIXTURES / "nodes.csv", edges=FIXTURES / "edges.csv", **options)


def molecules(table=MOLECULES, **options):
    return ew.train_graphs(table, **{"epochs": 2, **options})


def one_atom():
    parts = pl.Series(["train", "train", "val", "test"])
    return molecules(FEW.with_columns(split=parts), task="regression")


def tiny_batches():
    """Batches of one molecule, of three, and of the rest."""

    def cut(parts, shuffle):
        return shares(np.split(np.concatenate(parts), [1, 4]) if shuffle else parts, shuffle)

    with patch("edgewise.tasks.dataset.shares", cut):
        return molecules()


def series():
    return ew.train_series(FIXTURES / "signal.csv", edges=FIXTURES / "roads.csv", epochs=2)


class Toy(nn.Module):
    """Only row 0 uses `rare`, and no row uses `never`."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.rare, self.never = (nn.Linear(3, 3) for _ in range(3))
        self.norm, self.dropout, self.masks = nn.BatchNorm1d(3), dropout, []

    def forward(self, x, rare):
        if self.training:
            self.masks.append(nn.functional.dropout(torch.ones(64), self.dropout).tolist())
        x = self.first(x)
        self.norm.train(self.training and len(x) > 1)
        return self.norm(x + rare * self.rare(x) if rare.any() else x)


def toy(dropout=0.0, size=2):
    """Seven rows, which in batches of 2 leave one batch too small to share."""
    torch.manual_seed(0)
    network, x, built = Toy(dropout), torch.randn(10, 3), []

    def batches(rows, device, shuffle=None):
        for chosen in chunks(rows, size, shuffle):
            built.extend(chosen.tolist())
            yield Batch((x[chosen], torch.tensor(chosen == 0)[:, None]), chosen)

    def loss(outputs, rows):
        return (outputs - x[rows]).square().mean()

    rows = {"train": np.arange(7), "val": np.arange(7, 10)}
    with processes.together():
        fit(network, batches, loss, **rows, schedule=Schedule(1, 0.1), seed=0, run="toy")
    return network, built


def steps(train, dropout):
    """Every step's gradient at fixed random weights, then the buffers and the record of the run."""
    found, build = [], Architecture.build

    def random_network(architecture):
        off = {name: 0.0 for name in architecture.options if "dropout" in name and not dropout}
        network = build(architecture.with_options(**off))
        for weight in network.parameters():  # or a last layer of zeros would hide the rest
            weight.data += 0.05 * torch.randn_like(weight)
        return network

    def record(weights, *_, **__):
        found.append([None if w.grad is None else w.grad.clone() for w in weights])

    with (
        patch.object(Architecture, "build", random_network),
        patch.object(Schedule, "rate", lambda *_: 0.0),
        patch.object(nn.utils, "clip_grad_norm_", record),
    ):
        result = train()
    network, record = (result[0], {}) if train is toy else (result.networks, result.training)
    return found, [*network.buffers()], record


def against_one_process(train, dropout=False):
    shared, buffers, record = steps(train, dropout)
    with processes.apart(), contextlib.redirect_stderr(io.StringIO()):
        alone, own_buffers, own_record = steps(train, dropout)

    def error(found, wanted):
        found, wanted = (
            torch.cat([t.flatten() for t in x if t is not None]) for x in (found, wanted)
        )
        return float((found - wanted).norm() / wanted.norm())

    return {
        "gradients": [error(*pair) for pair in zip(shared, alone, strict=True)],
        "buffers": error(buffers, own_buffers) if buffers else 0.0,
        "unused": [[[g is None for g in step] for step in run] for run in (shared, alone)],
        "records": [record, own_record],
    }


def fingerprint(model):
    return checkpoint.digest(weight.numpy() for weight in model.networks.state_dict().values())


def outcome(train, **options):
    try:
        return fingerprint(train(**options))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def resuming():
    def fail_in_second_network(epoch):
        if RANK == 1 and epoch.run.endswith("2"):
            raise ZeroDivisionError("of the user's")

    options, epochs = {"model": "gin", "ensemble": 2}, []
    again = {**options, "out": "broken", "resume": True}
    return {
        "whole": outcome(molecules, **options),
        "broken": outcome(molecules, **options, out="broken", on_epoch=fail_in_second_network),
        "unasked": outcome(molecules, **options, out="broken"),
        "resumed": outcome(molecules, **again, on_epoch=epochs.append),
        "finished": outcome(molecules, **again, on_epoch=epochs.append),
        "epochs": len(epochs),
    }


def mistakes():
    found = {
        "both": outcome(molecules, target="absent"),
        "file": outcome(molecules, table=[MOLECULES, "absent.csv"][RANK]),
        "data": outcome(molecules, table=MOLECULES.with_columns(pl.col("weight") + RANK)),
        "flag": outcome(molecules, epochs=1 + RANK),
    }
    with patch.object(os, "fsync", side_effect=OSError(28, "No space left on device")):
        return {**found, "disk": outcome(molecules, out="full")}


def command(*arguments):
    out, err, code = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main(arguments)
        except SystemExit as error:
            code = error.code
    return {"out": out.getvalue(), "err": err.getvalue(), "code": code}


def as_second_on_machine(*arguments):
    with patch.dict(os.environ, LOCAL_RANK=str(RANK)):
        return command(*arguments)


def with_own_group():
    dist.init_process_group("gloo")
    logged = []
    logger = logging.getLogger("edgewise")
    logger.setLevel(logging.INFO)
    with patch.object(logger, "handlers", [logging.Handler()]):
        logger.handlers[0].emit = logged.append
        found = outcome(molecules, model="gin", ensemble=2)
    dist.all_reduce(total := torch.ones(()))
    dist.destroy_process_group()
    return {"weights": found, "total": float(total), "logged": len(logged)}


def every_case(arguments):
    network, built = toy(dropout=0.5, size=7)
    with patch.object(processes, "_MOST_BYTES_IN_ONE_ROUND", 0):  # as for large tensors
        by_all_reduce = against_one_process(toy)
    found = {
        "toy": by_all_reduce,
        "molecules": against_one_process(molecules),
        "one atom": against_one_process(one_atom),
        "tiny batches": against_one_process(tiny_batches),
        "series": against_one_process(series),
        "whole graph": against_one_process(nodes, dropout=True),
        "sampled": against_one_process(lambda: nodes(fan_out=[2, 1])),
        "shares": {"masks": network.masks, "built": built},
        "resuming": resuming(),
        "mistakes": mistakes(),
        "command": command(*arguments),
        "typo": command(*arguments, "--overwrite", *["--epoks"] * RANK),
        "typo, second on a machine": as_second_on_machine(*arguments, "--epoks"),
        "own group": with_own_group(),
    }
    Path("found.json").write_text(json.dumps(found))


def killed_once():
    """The command line, whose second process is killed in the second epoch of its first try."""
    rate = Schedule.rate

    def rate_or_death(schedule, done):
        if RANK == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and done > 1 / 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return rate(schedule, done)

    with patch.object(Schedule, "rate", rate_or_death):
        runpy.run_module("edgewise", run_name="__main__")


if __name__ == "__main__":
    with (
        patch.object(checkpoint.Checkpoint, "due", lambda self: True),
        patch("edgewise.tasks.fitting.training_page", lambda *_: ""),
        patch("edgewise.tasks.settings.is_our_page", lambda path: True),
    ):
        killed_once()
        os.environ["TORCHELASTIC_RESTART_COUNT"] = "0"  # the other cases are new jobs
        every_case([*sys.argv[1:-1], "unbroken"])
