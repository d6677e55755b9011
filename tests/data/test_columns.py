import numpy as np
import polars as pl
import pytest

from edgewise.data.errors import InputError
from edgewise.data.features import encode_dense, fit_columns
from edgewise.data.reading import read_table
from edgewise.data.splits import hold_out, read_marks
from edgewise.data.targets import UNSEEN, Classes, Quantity, fit_target, is_labelled


def test_scalers_and_vocabularies_come_from_training_rows():
    table = read_table({"x": [1, 3, None, 1000, 4], "c": ["b", "NA", None, "new", "b"]})
    columns = fit_columns(table, ["x", "c"], np.arange(3))
    expected = [[-1, 0, 0, 1], [1, 0, 1, 0], [0, 1, 0, 0], [10, 0, 0, 0], [2, 0, 0, 1]]
    np.testing.assert_array_equal(encode_dense(table, columns), expected)


def test_mostly_zero_columns_stay_sparse():
    table = read_table({"count": [0, 0, 0, 4, 8], "unused": [0, 0, 0, 0, 1]})
    matrix = encode_dense(table, fit_columns(table, ["count", "unused"], np.arange(4)))
    assert np.count_nonzero(matrix) == 3
    np.testing.assert_array_equal(matrix[3:], [[1, 0], [2, 1]])


def test_names_are_left_out_and_numbers_can_be_categories(caplog):
    table = read_table({"who": [f"person {i}" for i in range(30)], "rooms": ["1", "2", "3+"] * 10})
    with pytest.raises(InputError, match=r"row 3, column 'rooms': '3\+'.*--categorical"):
        fit_columns(table, ["rooms"], np.arange(30))
    (column,) = fit_columns(table, ["who", "rooms"], np.arange(30), {"rooms"})
    assert column.categories == ["1", "2", "3+"]
    assert "'who'" in caplog.text


@pytest.mark.parametrize(
    ("values", "task", "expected"),
    [
        (["b", "a", None, "b"], None, Classes("y", ["a", "b"], [1, 2])),
        (["10", "2", "2.0", "NA"], None, Classes("y", ["2", "10"], [2, 1])),
        ([0.5, 1.5], None, Quantity("y", 1.0, 0.5)),
        ([0, 2], "regression", Quantity("y", 1.0, 1.0)),
        ([0.5, 1.5], "classification", Classes("y", ["0.5", "1.5"], [1, 1])),
    ],
)
def test_tasks(values, task, expected):
    assert fit_target(read_table({"y": values}), "y", np.arange(len(values)), task) == expected


def test_many_whole_numbers_are_a_quantity():
    table = read_table({"y": list(range(50)) * 5})
    assert fit_target(table, "y", np.arange(250)).task == "regression"


def test_labels_tell_blank_from_unseen():
    labels = Classes("y", ["0", "1"], [1, 1]).labels(read_table({"y": ["1.0", None, "2", "NA"]}))
    np.testing.assert_array_equal(labels, [1, np.nan, UNSEEN, np.nan])


def test_a_constant_target_is_refused():
    with pytest.raises(InputError, match="only 'a'"):
        fit_target(read_table({"y": ["a", "a", "b"]}), "y", np.arange(2))


def test_random_splits_are_stratified_and_keep_groups_whole():
    groups = np.arange(402) // 2
    strata = np.where(groups < 160, 0, np.where(groups < 200, 1, 2))
    parts = hold_out(np.arange(402), 2, groups=groups, strata=strata, seed=0)
    counts = [np.bincount(strata[part], minlength=3).tolist() for part in parts]
    assert counts == [[256, 64, 2], [32, 8, 0], [32, 8, 0]]
    assert sum(len(set(groups[part])) for part in parts) == 201
    other = hold_out(np.arange(402), 2, groups=groups, strata=strata, seed=1)
    assert set(other[2]) != set(parts[2])


def test_split_names():
    parts = read_marks(read_table({"split": ["Train", "valid", None, "test"]}), "split")
    assert parts.tolist() == ["train", "val", "", "test"]
    with pytest.raises(InputError, match="row 2, column 'split': 'tset'"):
        read_marks(read_table({"split": ["train", "tset"]}), "split")


def test_categories_and_classes_match_across_formats(caplog):
    text = read_table({"flag": ["True", "False"], "zone": ["1", "2"]})
    typed = read_table(pl.DataFrame({"flag": [True, False], "zone": [1.0, 2.0]}))
    columns = fit_columns(text, ["flag", "zone"], np.arange(2), {"zone"})
    assert (encode_dense(text, columns) == encode_dense(typed, columns)).all()
    assert fit_target(text, "flag", np.arange(2)).labels(typed).tolist() == [1, 0]
    assert not caplog.text
    encode_dense(read_table({"flag": [True, None], "zone": [1, 9]}), columns)
    assert (
        len(caplog.records) == 1 and "'zone'" in caplog.text and "1 of 2 rows ('9')" in caplog.text
    )


@pytest.mark.parametrize("values", [["1", "2", "none"], ["no", "yes", "NA"]])
def test_a_word_that_may_be_a_class_or_a_blank_needs_the_task(values):
    table, rows = read_table({"y": values}), np.arange(3)
    with pytest.raises(InputError, match=r"row 3, .*a class or a missing label.*--task"):
        fit_target(table, "y", rows)
    target = fit_target(table, "y", rows, "classification")
    assert [target.classes[int(label)] for label in target.labels(table)] == values
    assert is_labelled(table, "y", "classification").all()


def test_a_vocabulary_can_be_capped():
    table = read_table({"c": [*"abbccc"]})
    (column,) = fit_columns(table, ["c"], np.arange(6), most_categories=2)
    assert column.categories == ["b", "c"]
