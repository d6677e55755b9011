import networkx
import numpy as np
import polars as pl
import pytest

from edgewise.data.edges import read_edges, read_ids
from edgewise.data.errors import InputError
from edgewise.data.lookup import Lookup
from edgewise.data.reading import read_table
from edgewise.data.tu import read_folder

IDS = pl.Series(["007", "7", "NA"])


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("source,target\n007,7\nNA,007\n", None),
        ("Target,weight,Source\n7,1,007\n007,1,NA\n", None),
        ("a,b\n007,7\nNA,007\n", None),
        ("weight,a,b\n7,007,7\n7,NA,007\n", None),
        ("edge_id,To,From\n7,7,007\nNA,007,NA\n", None),
        ("id,friend,since\n007,7,2001\nNA,007,2002\n", None),
        ("a,b\n7,007\n007,NA\n", ("b", "a")),
        ("007,7\nNA,007\n", None),
        ("# links\n007 7\nNA 007\n", None),
    ],
)
def test_edge_lists(tmp_path, content, columns):
    (tmp_path / "e.csv").write_text(content)
    assert read_edges(tmp_path / "e.csv", IDS, columns=columns).index.tolist() == [[0, 2], [1, 0]]


def test_ends_that_could_be_any_two_columns_are_refused(tmp_path):
    (tmp_path / "e.csv").write_text("id,a,b\n7,007,7\nNA,NA,007\n")
    with pytest.raises(InputError, match=r"any two of 'id', 'a'.*--edge-columns"):
        read_edges(tmp_path / "e.csv", IDS)


def test_an_unknown_end_is_located(tmp_path):
    (tmp_path / "e.csv").write_text("source,target\n007,7\n7,07\n")
    with pytest.raises(InputError, match=r"e\.csv, line 3, column 'target': '07' is not the id"):
        read_edges(tmp_path / "e.csv", IDS)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (["a", "b", "a"], "row 3, column 'id': 'a' is a duplicate of the id on row 1"),
        (["a", None], "row 2, column 'id': a blank"),
        (["a", "Total"], "row of totals"),
    ],
)
def test_bad_ids(ids, message):
    with pytest.raises(InputError, match=message):
        read_ids(read_table({"id": ids}), "id")


def test_only_missing_reverse_edges_are_added():
    edges = read_edges({"source": list("abbc"), "target": list("bacc")}, pl.Series(list("abc")))
    index, origins = edges.flowing(3, directed=False)
    assert index.tolist() == [[0, 1, 1, 2, 2], [1, 0, 2, 2, 1]]
    assert origins.tolist() == [0, 1, 2, 3, 2]


@pytest.mark.parametrize("names", ["abcd", "3712"])
@pytest.mark.parametrize(
    "content",
    [
        "0,0.5,0,0\n0,0,0,0\n2,0,0,0\n0,0,0,0\n",
        "0 0.5 0 0\n0 0 0 0\n2 0 0 0\n0 0 0 0\n",
        "0;0,5;0;0\n0;0;0;0\n2;0;0;0\n0;0;0;0\n",
        "{1},{0},{2},{3}\n0,0,0,0\n0.5,0,0,0\n0,2,0,0\n0,0,0,0\n",
        ",{1},{0},{2},{3}\n{0},0.5,0,0,0\n{2},0,2,0,0\n{1},0,0,0,0\n{3},,,,\n",
        "id,{1},{0},{2},{3}\n{0},0.5,0,0,0\n{2},0,2,0,0\n{1},0,0,0,0\n{3},0,0,0,0\n",
        "{0} {1} 0.5\n{2} {0} 2\n",
    ],
)
def test_matrices_and_weights(tmp_path, names, content):
    (tmp_path / "e.csv").write_text(content.format(*names))
    edges = read_edges(tmp_path / "e.csv", pl.Series(list(names)))
    assert edges.index.tolist() == [[0, 2], [1, 0]]
    assert edges.table["weight"].cast(float).to_list() == [0.5, 2]


def test_a_matrix_header_in_another_case(tmp_path):
    (tmp_path / "e.csv").write_text(",B,A\na,3,0\nb,0,0\n")
    assert read_edges(tmp_path / "e.csv", pl.Series(["a", "b"])).index.tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("content", "ids", "message"),
    [
        ("0,1,1\n1,0,1\n0,1,0\n", "012", "could be a list of edges or an adjacency matrix"),
        ("0,1,1,0\n1,0,1,0\n0,1,0,1\n1,0,0,0\n", "01234", "would need 5 rows and columns"),
        ("0,1,1,0\n1,0,x,0\n0,1,0,1\n1,0,0,0\n", "abcd", "line 2, column 'column 3': 'x'"),
    ],
)
def test_a_doubtful_matrix_is_refused(tmp_path, content, ids, message):
    (tmp_path / "e.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_edges(tmp_path / "e.csv", pl.Series(list(ids)))


@pytest.mark.parametrize(
    "content",
    [
        ",from,to\n0,1,2\n1,2,3\n",
        "#,from,to\n0,1,2\n1,2,3\n",
        "Unnamed: 0,from,to\n0,1,2\n1,2,3\n",
        "1,2,\n2,3,0.5\n",
        "1,2,0.5,\n2,3,0.5,\n",
        "# source target\n1 2\n2 3\n",
        "# target source\n2\t1\n3\t2\n",
        "# Edges from source to target\n1 2\n# more\n2 3\n",
        "# Directed graph, 2020\n# Nodes: 3, Edges: 2\n" * 40 + "1\t2\n2\t3\n",
        "% sym unweighted\n1 2\n2 3\n",
    ],
)
def test_row_numbers_blank_weights_and_comments(tmp_path, content):
    (tmp_path / "e.csv").write_text(content)
    assert read_edges(tmp_path / "e.csv", pl.Series([*"01234"])).index.tolist() == [[1, 2], [2, 3]]


def test_a_cell_that_starts_with_a_hash_is_no_comment(tmp_path):
    (path := tmp_path / "e.csv").write_text("#a,b\nb,#a\n")
    assert read_edges(path, pl.Series(["#a", "b", "c"])).index.tolist() == [[0, 1], [1, 0]]
    path.write_text("# links\na,b\n#N/A,b\n")
    with pytest.raises(InputError, match=r"line 3, .*'#N/A' is not the id"):
        read_edges(path, pl.Series([*"abc"]))


def test_a_bare_matrix_with_blanks_for_zeros(tmp_path):
    (tmp_path / "e.csv").write_text(",1,,\n,,1,\n1,,,\n1,,,\n")
    edges = read_edges(tmp_path / "e.csv", pl.Series([*"abcd"]))
    assert edges.index.tolist() == [[0, 1, 2, 3], [1, 2, 0, 0]]


def test_a_first_edge_between_unknown_numbers_is_no_header(tmp_path):
    (tmp_path / "e.csv").write_text("98,99\n1,2\n")
    with pytest.raises(InputError, match=r"line 1, .*'98' is not the id"):
        read_edges(tmp_path / "e.csv", pl.Series([*"123"]))


@pytest.mark.parametrize("separator", " ,\t")
def test_networkx_edge_lists(tmp_path, separator):
    graph = networkx.path_graph(100)
    ids, path = pl.Series(list(map(str, graph))), tmp_path / "e.edgelist"
    networkx.write_edgelist(graph, path, delimiter=separator)
    edges = read_edges(path, ids)
    assert edges.index.T.tolist() == list(map(list, graph.edges))
    assert edges.table.other_columns(edges.ends) == []

    for number in range(1, 99):
        graph.edges[number, number + 1].update(weight=-number, kind='it\'s "a", b}', path=[1, 2])
    graph.edges[98, 99]["weight"] = np.float64(0.5)
    networkx.write_edgelist(graph, path, delimiter=separator)
    table = read_edges(path, ids).table
    assert table.other_columns(edges.ends) == ["weight", "kind"]
    assert table["weight"].to_list() == [None, *(str(-n) for n in range(1, 98)), "0.5"]
    assert table["kind"][-1] == 'it\'s "a", b}'


def test_a_broken_record_is_located(tmp_path):
    (path := tmp_path / "e.txt").write_text("a b {'weight': 2}\nb a {'weight' 3}\n")
    with pytest.raises(InputError, match=r"line 2, .* is not like \{'weight': 2\}"):
        read_edges(path, pl.Series([*"abcd"]))


def test_reverse_edges_of_a_graph_with_repeats_loops_and_a_hub(monkeypatch):
    monkeypatch.setattr("edgewise.data.incoming._EDGES_AT_ONCE", 16)
    index = (np.random.default_rng(0).random((2, 300)) ** 3 * 40).astype(int) + 2
    edges = read_edges(dict(zip(["source", "target"], index, strict=True)), numbered(50))
    pairs = list(map(tuple, index.T.tolist()))
    lacking = [row for row, pair in enumerate(pairs) if pair[::-1] not in pairs]
    flowing, origins = edges.flowing(50, directed=False)
    assert origins.tolist() == [*range(300), *lacking]
    assert list(map(tuple, flowing.T.tolist())) == pairs + [pairs[row][::-1] for row in lacking]


def test_too_many_edges_are_refused(monkeypatch):
    monkeypatch.setattr("edgewise.data.incoming.MOST_EDGES", 3)
    edges = read_edges({"source": [0, 1], "target": [1, 2]}, numbered(3))
    with pytest.raises(InputError, match="makes 4 edges"):
        edges.flowing(3, directed=False)


def test_every_id_is_found_and_nothing_else():
    ids = numbered(20_000)
    cells = pl.concat([ids.reverse(), "0" + ids, pl.Series([None], dtype=pl.String)])
    assert Lookup(ids)(cells).tolist() == [*range(19_999, -1, -1), *[-1] * 20_001]


def numbered(count):
    return pl.Series(range(count)).cast(pl.String)


def test_a_tu_folder_saved_by_numpy(tmp_path):
    np.savetxt(tmp_path / "x_graph_indicator.txt", [1, 1, 2])
    np.savetxt(tmp_path / "x_A.txt", [[1, 2], [2, 1]], delimiter=", ")
    assert read_folder(tmp_path, "utf-8").edges.index.tolist() == [[0, 1], [1, 0]]
    np.savetxt(tmp_path / "x_A.txt", [[1, 2], [1.5, 1]], delimiter=", ")
    with pytest.raises(InputError, match=r"line 2, .* is not the number of a node"):
        read_folder(tmp_path, "utf-8")
