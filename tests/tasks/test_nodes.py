import networkx
import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal
from scipy import sparse

import edgewise as ew
from edgewise.data.errors import InputError
from edgewise.tasks.networks.encoder import FeatureEncoder, SparseRows, feature_rows
from edgewise.tasks.nodes.train import MODELS


@pytest.fixture(scope="module")
def graph():
    """Each of 200 readers has one edge, from a writer whose colour is the reader's label."""
    random = np.random.default_rng(0)
    colour = random.choice(["red", "blue"], 400)
    ids = [f"n{i}" for i in range(400)]
    nodes = pl.DataFrame(
        {
            "id": ids,
            "colour": colour,
            "noise": random.normal(size=400),
            "label": [*colour[200:].tolist(), *[None] * 200],
            "split": ["train", "train", "val", "test"] * 100,
        }
    )
    return nodes, pl.DataFrame({"source": ids[200:], "target": ids[:200]})


def train(nodes, edges, **options):
    return ew.train_nodes(nodes, edges=edges, **{"target": "label", "epochs": 2, **options})


@pytest.fixture(scope="module")
def model(graph):
    return train(*graph, epochs=40, directed=True)


def test_labels_are_learnt_from_neighbours(graph, model):
    scores = model.training["scores"]["test"]
    assert scores["accuracy"] > 0.95
    assert scores["baseline"]["accuracy"] < 0.7
    assert [column.name for column in model.inputs.columns] == ["colour", "noise"]


def test_directed_edges_carry_nothing_backwards(graph):
    backwards = train(*graph, epochs=15, directed=True, edge_columns=("target", "source"))
    assert backwards.training["scores"]["test"]["accuracy"] < 0.75


def test_predictions_follow_ids_and_names_not_positions(graph, model):
    nodes, edges = graph
    expected = model.predict(nodes, edges=edges)
    assert expected.columns == ["id", "label", "label_p_blue", "label_p_red", "error"]
    shuffled = nodes.select("noise", "colour", "id").reverse()
    assert_frame_equal(model.predict(shuffled, edges=edges).reverse(), expected, abs_tol=1e-5)


def test_a_new_graph_with_an_unseen_category(model):
    nodes = {"id": ["007", "7", "NA"], "colour": ["green", "red", None], "noise": [None, 0, 1]}
    predictions = model.predict(nodes, edges={"source": ["7"], "target": ["007"]})
    assert predictions["id"].to_list() == nodes["id"]
    assert predictions["label_p_red"].is_finite().all()


def test_a_graph_with_no_edges(graph, model, caplog):
    nodes, edges = graph
    assert model.predict(nodes, edges=edges.clear())["label_p_red"].is_finite().all()
    assert "no edges" in caplog.text


def test_test_labels_change_nothing_but_the_test_score(graph):
    nodes, edges = graph
    hidden = pl.when(pl.col("split") == "test").then(pl.lit("other")).otherwise("label")
    first, second = train(nodes, edges), train(nodes.with_columns(label=hidden), edges)
    assert first.predict(nodes, edges=edges).equals(second.predict(nodes, edges=edges))
    assert second.training["scores"]["test"]["accuracy"] == 0


def test_evaluate_leaves_out_rows_seen_in_training(graph, model):
    nodes, edges = graph
    scores = model.evaluate(nodes.drop("split").reverse(), edges=edges)
    assert scores["rows"] == 50
    assert scores["accuracy"] == model.training["scores"]["test"]["accuracy"]
    assert "200 unlabelled, 150 seen in training" in scores["counted"]
    for table in (nodes, nodes.drop("split")):
        counts = [model.evaluate(table, edges=edges, split=s)["rows"] for s in ("train", "all")]
        assert counts == [100, 200]


def test_a_random_split_still_hides_the_split_column(graph):
    state = torch.get_rng_state()
    model = train(*graph, split="random")
    assert [len(model.rows[part]) for part in ("train", "val", "test")] == [160, 20, 20]
    assert "split" not in [column.name for column in model.inputs.columns]
    assert torch.equal(torch.get_rng_state(), state)


def test_validation_rows_are_drawn_from_train_when_none_is_marked(graph):
    nodes, edges = graph
    model = train(nodes.with_columns(pl.col("split").replace("val", "train")), edges)
    assert [len(model.rows[part]) for part in ("train", "val", "test")] == [135, 15, 50]


def test_regression_without_features_and_a_target_called_error(graph):
    nodes, edges = graph
    nodes = nodes.select("id", error=1000 + pl.col("noise"))
    predictions = train(nodes, edges, target="error").predict(nodes, edges=edges)
    assert predictions.columns == ["id", "error", "error_"]
    assert predictions["error"].is_between(990, 1010).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "lable"}, "no column 'lable'. Its columns are"),
        ({"target": "id"}, "two roles"),
        ({"ignore": "absent"}, "no column 'absent'"),
        ({"task": "regression"}, "row 1, column 'label': .* is not a number"),
        ({"model": "lstm"}, "--model must be one of 'smoother'"),
        ({"precision": "int8"}, "--precision"),
        ({"ensemble": 0}, "--ensemble"),
        ({"split": "scaffold"}, "for molecules"),
        ({"split": "time"}, "--time"),
        ({"epochs": 0}, "--epochs"),
        ({"device": "toaster"}, "--device"),
        ({"split": "random", "split_column": "split"}, "not both"),
    ],
)
def test_mistakes(graph, options, message):
    with pytest.raises(InputError, match=message):
        train(*graph, **options)


def test_edge_attributes_are_learnt(graph):
    nodes, edges = graph
    edges = edges.with_columns(tone=nodes["label"].head(200), id=np.arange(200), constant=1)
    model = train(nodes.drop("colour"), edges, model="transformer", epochs=15)
    assert [column.name for column in model.inputs.edge_columns] == ["tone"]
    assert model.training["scores"]["test"]["accuracy"] > 0.95
    with pytest.raises(InputError, match="no column 'tone'"):
        model.predict(nodes, edges=edges.drop("tone"))
    for hidden, options in (("tone", {"ignore": "tone"}), ("label", {})):
        model = train(nodes, edges.rename({"tone": hidden}), model="smoother", **options)
        assert model.inputs.edge_columns == []


@pytest.mark.parametrize("name", MODELS)
def test_every_model_trains_in_half_precision_with_edge_weights(graph, name):
    nodes, edges = graph
    edges = edges.with_columns(weight=np.linspace(0, 1, 200))
    model = train(nodes, edges, model=name, precision="bfloat16", epochs=1)
    assert model.predict(nodes, edges=edges)["label_p_red"].is_finite().all()
    assert {weight.dtype for weight in model.networks.parameters()} == {torch.float32}
    view = model.explain(nodes, edges=edges, id="n0").data
    assert view["labels"] == ["n0", "n200"]
    assert bool(view["layers"]) == (name not in ("gcn", "sage", "gin", "mpnn"))
    assert bool(view["slots"]) == (name == "memory")


def test_a_split_by_time_tests_on_the_latest_rows(graph):
    nodes, edges = graph
    nodes = nodes.with_columns(joined=pl.date(2020, 1, 1) - pl.duration(days=pl.int_range(400)))
    model = train(nodes, edges, time="joined", model="smoother")
    assert model.rows["test"] == [f"n{i}" for i in range(20)]
    assert model.rows["val"] == [f"n{i}" for i in range(20, 40)]
    assert [column.name for column in model.inputs.columns] == ["colour", "noise"]


@pytest.mark.parametrize("kind", ["graphml", "gml", "gexf"])
def test_a_graph_file_gives_the_result_of_its_tables(graph, tmp_path, kind):
    nodes, edges = graph
    nodes, edges = nodes.rename({"label": "y"}), edges.with_columns(weight=np.arange(200) / 2)
    network = networkx.Graph()
    for row in nodes.iter_rows(named=True):
        network.add_node(row.pop("id"), **{k: v for k, v in row.items() if v is not None})
    network.add_weighted_edges_from(edges.rows())
    getattr(networkx, f"write_{kind}")(network, path := tmp_path / f"g.{kind}")
    model = train(path, None, target="y", model="transformer")
    assert {column.name for column in model.inputs.columns} == {"colour", "noise"}
    assert [column.name for column in model.inputs.edge_columns] == ["weight"]
    assert_frame_equal(model.predict(path), model.predict(nodes, edges=edges), abs_tol=1e-5)
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(InputError, match=f"g.{kind} is not valid"):
        model.predict(path)


def test_sparse_rows_encode_like_dense_ones():
    matrix = sparse.random_array((31, 17), density=0.05, dtype=np.float32, format="csr", rng=0)
    rows = feature_rows(matrix, torch.device("cpu"))
    assert isinstance(rows, SparseRows)
    encoder = FeatureEncoder(17, 5, dropout=0.0)
    torch.testing.assert_close(encoder(rows), encoder(torch.from_numpy(matrix.toarray())))


def test_an_attribute_can_name_the_nodes_of_a_graph_file(tmp_path):
    ring = networkx.cycle_graph(20)
    for node in ring:
        ring.nodes[node].update(name=f"Person {node}", label="ab"[node % 2])
    networkx.write_graphml(ring, path := tmp_path / "ring.graphml")
    model = train(path, None, id="name", model="smoother")
    assert model.predict(path)["name"].to_list() == [f"Person {node}" for node in ring]


def test_evaluate_reports_unknown_classes(graph, model, caplog):
    nodes, edges = graph
    model.evaluate(nodes.with_columns(pl.col("label").replace("red", "RED")), edges=edges)
    assert "a class that the model does not know" in caplog.text and "'RED'" in caplog.text
    with pytest.raises(InputError, match="not a class of the model"):
        model.evaluate(nodes.with_columns(pl.col("label").str.to_uppercase()), edges=edges)


def test_edge_inputs_stay_narrow_and_unlabelled_rows_are_counted(graph, caplog):
    caplog.set_level("INFO")
    nodes, edges = graph
    edges = pl.concat([edges] * 3).with_columns(day=pl.format("d{}", pl.int_range(600) // 3))
    edges = edges.with_columns(when=pl.date(2024, 1, pl.int_range(600) % 30 + 1))
    (column,) = train(nodes, edges, model="smoother").inputs.edge_columns
    assert column.width == 64 and "200 unlabelled rows" in caplog.text


def test_a_split_by_time_hides_later_nodes_and_their_edges(graph):
    nodes, edges = graph
    nodes = nodes.with_columns(time=pl.int_range(400) % 200)
    edges = edges.with_columns(weight=pl.int_range(200) % 7)
    changed = nodes.with_columns(pl.col("noise") + 5 * (pl.col("time") >= 180))
    later = pl.DataFrame({"source": ["n199", "n399"], "target": ["n0", "n170"], "weight": 50})
    first = train(nodes, edges, time="time", model="gat")
    second = train(
        changed, pl.concat([edges, later], how="vertical_relaxed"), time="time", model="gat"
    )
    assert first.training["runs"] == second.training["runs"]
    assert first.predict(nodes, edges=edges).equals(second.predict(nodes, edges=edges))
