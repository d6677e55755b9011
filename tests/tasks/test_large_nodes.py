"""Sampled training, and predictions made layer by layer, on graphs small enough to check."""

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

import edgewise as ew
from edgewise.data.errors import InputError
from edgewise.data.room import left_in_control_groups
from edgewise.tasks.networks.blocks import CONVOLUTIONS
from edgewise.tasks.nodes import batches, costs, plans, routes

SIZE = 600


@pytest.fixture(scope="module")
def graph():
    """A node's label is the sign of the sum of `x` over the nodes two edges upstream."""
    random = np.random.default_rng(0)
    x, sources = random.normal(size=SIZE), random.integers(SIZE, size=(SIZE, 2))
    label = np.where(x[sources[sources]].sum(axis=(1, 2)) > 0, "up", "down")
    nodes = pl.DataFrame({"id": range(SIZE), "x": x, "label": label})
    return nodes, pl.DataFrame({"source": sources.ravel(), "target": np.arange(SIZE).repeat(2)})


def weighted(edges):
    return edges.with_columns(weight=pl.int_range(len(edges)) % 7)


def train(nodes, edges, **options):
    return ew.train_nodes(nodes, edges=edges, **{"target": "label", "epochs": 2, **options})


def treat_as_large(monkeypatch):
    monkeypatch.setattr(batches, "_SMALL", costs.Size(0, 0, 0))
    monkeypatch.setattr(routes, "CHUNK_SIZE", 700)


def free(monkeypatch, size):
    for module in plans, costs:
        monkeypatch.setattr(module, "free_memory", lambda _: size)


def assert_same_page(found, expected):
    assert found["labels"] == expected["labels"] and found["total"] == expected["total"]
    assert np.array_equal(found["links"], expected["links"])
    for ours, theirs in zip(found["targets"], expected["targets"], strict=True):
        np.testing.assert_allclose(ours["scores"], theirs["scores"], rtol=1e-3, atol=1e-6)
        assert dict(ours["columns"]) == pytest.approx(dict(theirs["columns"]), rel=1e-3, abs=1e-6)
    for pair in zip(found["layers"], expected["layers"], strict=True):
        ours, theirs = (np.c_[one["edges"], one["weights"]] for one in pair)
        ours, theirs = (rows[np.lexsort(rows.T[::-1])] for rows in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
        assert pair[0]["name"] == pair[1]["name"]


def test_a_graph_that_would_be_slow_is_sampled_and_learnt(graph, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(plans, "_MOST_WORK", SIZE)
    treat_as_large(monkeypatch)
    model = train(*graph, directed=True, epochs=60)
    assert "Training on sampled batches" in caplog.text and "--batches full" in caplog.text
    assert model.training["job"]["--fan-out"] == [32, 32, 32]
    assert model.training["scores"]["test"]["accuracy"] > 0.85


@pytest.mark.parametrize("name", ["smoother", *CONVOLUTIONS, "transformer", "memory"])
def test_chunks_predict_and_explain_as_the_whole_graph_does(graph, name, monkeypatch):
    nodes, edges = graph[0], weighted(graph[1])
    options = {} if name == "memory" else {"fan_out": [2, 2]}
    if name == "sage":  # sparse inputs, two targets and two members
        nodes = nodes.with_columns(kind=pl.format("k{}", pl.col("id") % 60), y=pl.col("x") * 3)
        options |= {"target": ["label", "y"], "ensemble": 2}
    model = train(nodes, edges, model=name, epochs=1, **options)
    expected = model.predict(nodes, edges=edges, embeddings=True)
    page = model.explain(nodes, edges=edges, id="5").data
    treat_as_large(monkeypatch)
    assert_frame_equal(model.predict(nodes, edges=edges, embeddings=True), expected, abs_tol=1e-4)
    assert_same_page(model.explain(nodes, edges=edges, id="5").data, page)
    if name == "memory":
        free(monkeypatch, 2**10)
        with pytest.raises(InputError, match="reads them all at once, needs about"):
            model.predict(nodes, edges=edges)


def test_few_labels_try_the_smoother_on_sampled_batches_too(graph, monkeypatch):
    def tried():
        runs = train(*graph, batches="sampled", epochs=1).training["runs"]
        return [run["name"] for run in runs]

    assert tried() == ["smoother", "sage"]
    monkeypatch.setattr("edgewise.tasks.nodes.train._FEW_LABELS", SIZE // 2)
    assert tried() == ["sage"]


def test_a_model_to_be_replaced_has_no_say_in_the_choice(graph, tmp_path):
    train(*graph, model="sage", epochs=1, fan_out=[2], out=tmp_path)
    model = train(*graph, model="sage", epochs=1, out=tmp_path, resume=True, overwrite=True)
    assert model.training["job"]["--fan-out"] is None


def test_sampling_sees_no_later_node(graph, monkeypatch):
    treat_as_large(monkeypatch)
    nodes, edges = graph[0].with_columns(time="id"), graph[1]
    changed = nodes.with_columns(pl.col("x") + 5 * (pl.col("time") >= 540))
    later = pl.concat([edges, pl.DataFrame({"source": [599, 598], "target": [0, 500]})])
    first, second = (
        train(*pair, time="time", fan_out=[2, "all"]) for pair in ((nodes, edges), (changed, later))
    )
    assert first.training["runs"] == second.training["runs"]


@pytest.mark.parametrize(("name", "moved"), [("gat", "blocks.8 blocks.9 norm"), ("smoother", "")])
def test_fine_tuning_trains_the_last_layers_of_a_deep_network(graph, name, moved, tmp_path):
    nodes, edges = graph[0].drop("x"), graph[1]
    parent = train(nodes, edges, model=name, epochs=1, out=tmp_path)
    flags = {"fan_out": [3, 3]} if moved else {"batches": "sampled"}
    model = train(nodes, edges, fine_tune=tmp_path, **flags)
    before, after = (one.networks[0].state_dict() for one in (parent, model))
    changed = [key for key in before if not torch.equal(before[key], after[key])]
    assert {key[:8] if "blocks" in key else key[:4] for key in changed} == {*moved.split(), "head"}
    scores = model.evaluate(nodes, edges=edges, split="test")
    assert scores["auroc"] == pytest.approx(model.training["scores"]["test"]["auroc"], abs=0.005)


def test_resuming_repeats_the_choice_whatever_is_free(graph, monkeypatch, tmp_path):
    def stop(epoch):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(costs, "_CHUNK_BYTES", 0)
        patch.setattr(plans, "_BATCH_ROWS", (40, 40))
        free(patch, 2**22)
        unbroken = train(*graph)
        with pytest.raises(KeyboardInterrupt):
            train(*graph, out=tmp_path, on_epoch=stop)
        free(patch, 2**40)
        resumed = train(*graph, out=tmp_path, resume=True)
    assert resumed.training["job"]["--fan-out"]
    assert all(map(torch.equal, resumed.networks.parameters(), unbroken.networks.parameters()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"sampled batches needs about \d+ MiB of memory, and 1 MiB is free"),
        ({"batches": "full"}, "whole graph at once needs about .* --batches sampled"),
        ({"model": "memory"}, "needs about .* memory reaches too far"),
        ({"model": "gps", "batches": "sampled"}, "gps reaches too far"),
        ({"batches": "some"}, "--batches must be"),
        ({"batches": "full", "fan_out": [2]}, "leave out --batches full"),
        ({"fan_out": [2, 0]}, "--fan-out must be 1 or more"),
        ({"fan_out": 2}, "for each layer"),
    ],
)
def test_refusals(graph, monkeypatch, options, message):
    free(monkeypatch, 2**20)
    with pytest.raises(InputError, match=message):
        train(*graph, **options)


def test_limits_of_control_groups(tmp_path):
    files = {
        "proc/self/cgroup": "0::/job/step\n3:cpu:/x\n4:memory:/hidden\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "1000\n",
        "sys/fs/cgroup/job/memory.current": "700\n",
        "sys/fs/cgroup/job/memory.stat": "anon 500\ninactive_file 150\nactive_file 50\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "90\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "30\n",
        "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 5\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(left_in_control_groups(tmp_path)) == [500, 65]
