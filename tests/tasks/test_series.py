import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import edgewise as ew
from edgewise.data.errors import InputError

EDGES = {"source": ["lead"], "target": ["echo"]}


@pytest.fixture(scope="module")
def signal():
    """`echo` repeats the noise of `lead` one step later, so only the graph can forecast it."""
    noise = np.random.default_rng(0).normal(50, 5, 401)
    return pl.DataFrame({"time": np.arange(400) * 10, "lead": noise[1:], "echo": noise[:-1]})


def train(signal, **options):
    return ew.train_series(
        signal, **{"edges": EDGES, "window": 4, "horizon": 1, "epochs": 1, **options}
    )


@pytest.fixture(scope="module")
def model(signal):
    return train(signal, epochs=20)


def test_a_node_is_forecast_from_its_neighbour(signal, model):
    assert model.training["scores"]["test"]["targets"]["echo"]["rmse"] < 1.5
    alone = train(signal, edges=None, epochs=5, model="transformer")
    assert alone.training["scores"]["test"]["targets"]["echo"]["rmse"] > 4
    forecast = model.predict(signal)
    assert forecast.columns == ["time", "lead", "echo"] and forecast["time"].to_list() == ["4000"]
    assert forecast["echo"][0] == pytest.approx(signal["lead"][-1], abs=3)


def test_columns_go_by_name_and_rows_by_time(signal, model):
    shuffled = signal.select(pl.col("echo").alias(" ECHO"), "time", "lead", extra=1).reverse()
    assert_frame_equal(model.predict(shuffled), model.predict(signal))
    assert_frame_equal(model.predict(signal.tail(4), edges=EDGES), model.predict(signal))
    with pytest.raises(InputError, match="no column 'lead'"):
        model.predict(signal.drop("lead"))
    with pytest.raises(InputError, match="readings are 20 apart"):
        model.predict(signal.gather_every(2))


def test_a_missing_row_is_a_row_of_gaps(signal, model):
    is_gap = pl.col("time") == 3970
    blank = signal.with_columns(pl.when(~is_gap).then(pl.col("lead", "echo")))
    assert_frame_equal(model.predict(signal.filter(~is_gap)), model.predict(blank))
    assert np.isfinite(
        train(blank.with_columns(pl.col("lead").shift(9))).training["scores"]["test"]["rmse"]
    )


def test_evaluate_counts_later_times_beside_the_last_reading(signal, model):
    scores = model.evaluate(signal)
    assert scores["rows"] == 80 and scores["rmse"] == model.training["scores"]["test"]["rmse"]
    changes = np.diff(signal.drop("time").to_numpy(), axis=0)[-80:]
    assert scores["baseline"]["rmse"] == pytest.approx(np.sqrt(np.mean(changes**2)))
    assert model.evaluate(signal, split="val")["rows"] == 40


def test_without_times_the_whole_table_counts(signal):
    model = train(signal.drop("time"), horizon=2, ensemble=2)
    assert model.predict(signal).columns == ["lead", "echo", "lead_std", "echo_std"]
    assert model.evaluate(signal)["rows"] == 400 - 4 - 1
    assert model.evaluate(signal, split="test")["rmse"] == model.training["scores"]["test"]["rmse"]


@pytest.mark.parametrize("marked", [False, True])
def test_test_readings_change_nothing_but_the_test_score(signal, marked):
    start = 100 if marked else 320
    is_test = pl.int_range(400).is_between(start, start + 79)
    if marked:
        signal = signal.with_columns(
            split=pl.when(is_test).then(pl.lit("test")).otherwise(pl.lit("train"))
        )
    changed = signal.with_columns(pl.col("lead", "echo") + 1000 * is_test)
    first, second = train(signal), train(changed)
    assert first.predict(signal).equals(second.predict(signal))
    assert first.training["scores"]["val"] == second.training["scores"]["val"]


def test_edges_may_name_an_ignored_column(signal):
    edges = {"source": ["LEAD", "broken"], "target": ["echo", "echo"]}
    model = train(signal.with_columns(broken=None), edges=edges, ignore="broken")
    assert model.inputs.links.index.tolist() == [[0, 1], [1, 0]]


def test_a_bare_matrix_keeps_the_order_of_training(signal, tmp_path):
    signal = signal.select("time", "lead", pl.lit(0).alias("broken"), "echo")
    (path := tmp_path / "matrix.csv").write_text("0,0,1\n0,0,0\n0,0,0\n")
    model = train(signal, edges=path, ignore="broken", directed=True)
    assert model.inputs.links.index.tolist() == [[0], [1]]
    assert model.predict(signal.select("echo", "lead", "time"), edges=path).equals(
        model.predict(signal)
    )


def test_fine_tuning_tests_only_on_new_times(signal, model, tmp_path):
    model.save(tmp_path)
    tuned = train(signal.head(350), fine_tune=tmp_path)
    assert tuned.training["scores"]["test"]["rows"] == 30
    assert tuned.training["scores"]["test"]["targets"]["echo"]["rmse"] < 2


def test_the_explanation_points_at_the_leading_reading(signal, model):
    signal = signal.with_columns(pl.col("lead").replace(signal["lead"][-1], 58))
    view = model.explain(signal, id="echo").data
    assert view["labels"] == ["echo", "lead"]
    scores = view["series"]["scores"][0]
    assert np.unravel_index(np.abs(scores).argmax(), scores.shape) == (1, 3)
    assert view["memory"]["weights"].sum(axis=-1) == pytest.approx(1, abs=1e-5)


def test_a_clock_under_another_name_is_not_a_node(signal):
    signal = signal.rename({"time": "ts"}).filter(pl.col("ts") != 50)
    with pytest.raises(InputError, match=r"'ts' moves by 10 .*--time.*--ignore"):
        train(signal)
    assert train(signal, time="ts", window=np.int64(4)).inputs.nodes == ["lead", "echo"]


def test_fine_tuning_without_times_gives_no_test_score(signal, tmp_path, caplog):
    train(signal.drop("time"), ensemble=2).save(tmp_path)
    tuned = train(signal.drop("time").head(200), fine_tune=tmp_path)
    assert list(tuned.training["scores"]) == ["val"] and not tuned.rows["test"]
    assert "No test score" in caplog.text and "--ensemble 2" in caplog.text


@pytest.mark.parametrize("flag", [{"ignore": "lead"}, {"time": "lead"}, {"directed": True}])
def test_fine_tuning_passes_over_no_flag(signal, model, tmp_path, flag):
    model.save(tmp_path)
    with pytest.raises(InputError, match=f"leave out --{next(iter(flag))}"):
        train(signal, fine_tune=tmp_path, **flag)


def test_wild_and_absent_readings_are_pointed_out(signal, model, caplog):
    wild = signal.with_columns(signal["echo"].clone().scatter(398, 3.4e38))
    for use in (model.predict, train):
        with pytest.raises(InputError, match=r"row 399, column 'echo': .* out of range"):
            use(wild)
    model.predict(signal.with_columns(echo=None))
    assert "no reading of 'echo'" in caplog.text


@pytest.mark.parametrize("first", ["0.5,1.25", "2024-01-01,3", "2024-01-01 00:00:00,3"])
def test_a_table_without_a_header_is_refused(tmp_path, first):
    (tmp_path / "s.csv").write_text(f"{first}\n" * 30)
    with pytest.raises(InputError, match=r"first row .* is readings"):
        ew.train_series(tmp_path / "s.csv")


@pytest.mark.parametrize("names", [["773869", "767541"], ["10.0.0.1", "10.0.0.2"]])
def test_numbers_and_addresses_name_sensors(signal, names):
    table = signal.select(pl.col("lead").alias(names[0]), pl.col("echo").alias(names[1]))
    assert train(table, edges=None).predict(table).columns == names


def test_months_and_weeks_written_as_numbers(signal):
    def periods(per_year):
        count = np.arange(len(signal))
        return signal.with_columns(time=(1990 + count // per_year) * 100 + count % per_year + 1)

    model = train(periods(12))
    for table in periods(12), periods(12).cast({"time": float}):
        assert model.predict(table[:396])["time"].to_list() == ["2023-01-01"]
    with pytest.raises(InputError, match="'199013' looks like a year and a week"):
        train(periods(52))


def test_a_horizon_out_of_all_proportion(signal):
    with pytest.raises(InputError, match="too few steps"):
        train(signal, horizon=10**11)


def test_a_new_column_is_pointed_out(signal, model, caplog):
    model.predict(signal)
    assert not caplog.text
    model.predict(signal.with_columns(extra=pl.col("lead")))
    assert "no node for 'extra'" in caplog.text
