import numpy as np
import pytest

from edgewise.data.errors import InputError
from edgewise.data.reading import read_table
from edgewise.data.splits import by_time
from edgewise.data.times import read_timeline, read_times


def timeline(*cells):
    return read_timeline(read_table({"t": cells}), "t")


@pytest.mark.parametrize(
    ("cells", "following"),
    [
        (["0.1", "0.2", "0.3", "0.5"], "0.6"),
        (["2024-02-25", "2024/2/26", "2024-02-27", "2024-02-29"], "2024-03-01"),
        (["20240130", "20240131", "20240201", "20240203"], "2024-02-04"),
        (["2024-01", "2024-02", "2024-03", "2024-05"], "2024-06-01"),
        (["2023-10-31", "2023-11-30", "2023-12-31", "2024-02-29"], "2024-03-31"),
        (
            [f"2024-01-01 {t}" for t in ("9:00", "09:05", "09:10", "09:20:03")],
            "2024-01-01 09:25:03",
        ),
        (
            [
                f"2024-03-31T{t}"
                for t in ("00:00+01:00", "01:00+01:00", "03:00+02:00", "05:00+02:00")
            ],
            "2024-03-31 06:00:00+02:00",
        ),
    ],
)
def test_steps_gaps_and_the_next_time(cells, following):
    found = timeline(*reversed(cells))
    assert found.steps.tolist() == [4, 2, 1, 0]
    assert found.at(5) == following


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024", "02/02/2024"], "row 1.*2024-12-31"),
        (["2024-01-01", "2024-02-30"], "row 2.*not a date"),
        (["1", "2", "2.0"], "row 3.*duplicate of the time on row 2"),
        (["1", None], "row 2.*a blank"),
        (["1", "2", "3", "4.5"], "row 4.*between two steps"),
        (["1", "2", "3", "4000"], "row 4.*3,997 steps after"),
    ],
)
def test_bad_times(cells, message):
    with pytest.raises(InputError, match=message):
        timeline(*cells)


def test_a_split_by_time_keeps_ties_whole():
    times = np.repeat([3.0, 1.0, 2.0], [10, 5, 5])
    assert [set(times[part]) for part in by_time(np.arange(20), times)] == [{1}, {2}, {3}]
    with pytest.raises(InputError, match="too few different times"):
        by_time(np.arange(10), times)


def test_spellings_of_one_moment_agree_and_impossible_ones_are_refused():
    cells = ["1969-12-31 23:59:58", "1969-12-31T23:59:58", "1970/1/1 0:59:58+01:00", None]
    np.testing.assert_array_equal(read_times(read_table({"t": cells}), "t"), [-2, -2, -2, np.nan])
    np.testing.assert_array_equal(read_times(read_table({"t": cells[:1]}), "t"), [-2])
    for cell in ("2023-02-29 00:00:00", "2023-01-01 23:59:60", "2023-01-01 25:00:00"):
        with pytest.raises(InputError, match=r"row 2, .* is not a date"):
            read_times(read_table({"t": [cells[0], cell]}), "t")
