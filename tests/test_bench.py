"""The bench command: what it runs, skips, prints and draws. Nothing here depends on a speed."""

import json

import pytest
from cases import attention_inputs, attention_on, listed
from torch.testing import assert_close

import edgewise as ew
from edgewise.bench import Case, Survey, draw, measuring, peers, survey
from edgewise.bench.edge_file import read_alone
from edgewise.cli import main
from edgewise.data.errors import InputError

QUICK = ["bench", "--device", "cpu", "--rounds", "1", "--limit", "1e6"]
EVERYONE = {"masked", "scatter", "kernels", "dense"}


@pytest.fixture(autouse=True)
def one_call_a_turn(monkeypatch):
    monkeypatch.setattr(measuring, "TURN_SECONDS", 0)


@pytest.mark.parametrize("graph", [listed(9, 9, 12), listed(5, 5, 60), ew.Graph.complete(4)])
def test_the_peers_compute_the_operator(graph):
    x = attention_inputs(graph, value_width=5)
    rows, index = x.values(), graph.edge_index
    with ew.backend("reference"):
        expected = attention_on(graph)(**x)
    for form in peers.dense_forms(*rows, index):
        assert_close(form(), expected)
    assert_close(peers.gather_and_scatter(*rows, index), expected)


def test_random_graphs_have_the_density_asked_for_and_no_repeats():
    index = measuring.random_edges(300, 0.2)
    assert abs(index.shape[1] / 300**2 - 0.2) < 0.01
    assert index.unique(dim=1).shape == index.shape
    assert measuring.random_edges(7, 1).shape == (2, 49)


def test_the_map_as_a_table_and_a_picture(tmp_path, capsys):
    picture = tmp_path / "map.png"
    main([*QUICK, "--nodes", "8", "30", "--densities", "0.1", "1", "-o", str(picture)])
    lines = capsys.readouterr().out.splitlines()
    assert "4 heads of 16, float32, forward and backward" in lines[0]
    assert [line.split()[:2] for line in lines[4:7]] == [
        ["8", "100%"],
        ["30", "10%"],
        ["30", "100%"],
    ]
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("text", "flags", "edges"),
    [("source,target\nann,bo\nbo,cy\ncy,bo\n", [], 4), ("10 20\n20 30\n", ["--directed"], 2)],
)
def test_an_edge_file_needs_no_node_table(text, flags, edges, tmp_path, capsys):
    (tmp_path / "edges.txt").write_text(text)
    main([*QUICK, "--edges", str(tmp_path / "edges.txt"), "--json", "--inference", *flags])
    found = json.loads(capsys.readouterr().out)
    (case,) = found["cases"]
    assert (found["source"], case["nodes"], case["edges"]) == ("edges.txt", 3, edges)
    assert set(case["seconds"]) == EVERYONE
    assert case["automatic"] in ("kernels", "dense")


PATH = [[0, 1, 2], [1, 2, 3]]
MATRIX = ["0,1,0,0", "0,0,1,0", "0,0,0,1", "0,0,0,0"]
LABELLED = [f"{name},{row}" for name, row in zip("abcd", MATRIX, strict=True)]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("list.csv", ["from,to,weight", "a,b,0.5", "b,c,7", "c,d,7"]),
        ("list.csv", ["kind,target,source,cost", "1,b,a,1", "2,c,b,1", "3,d,c,1"]),
        ("list.txt", ["# a comment", "2\t9", "9\t10", "10\t300"]),
        ("list.txt", ["a b", "b c", "c d"]),
        ("matrix.csv", MATRIX),
        ("matrix.csv", ["a,b,c,d", *MATRIX]),
        ("matrix.csv", [",a,b,c,d", *LABELLED]),
        (
            "path.gml",
            ["graph [", *(f"node [ id {n} ]" for n in range(4))]
            + [f"edge [ source {n} target {n + 1} ]" for n in range(3)]
            + ["]"],
        ),
    ],
)
def test_the_forms_of_an_edge_file(name, lines, tmp_path):
    (tmp_path / name).write_text("\n".join(lines) + "\n")
    edges, nodes = read_alone(tmp_path / name, None, "utf-8")
    assert (edges.index.tolist(), nodes) == (PATH, 4)


def test_a_data_frame_of_edges():
    edges, nodes = read_alone({"x": ["b", "c", "d"], "y": ["a", "b", "c"]}, ["y", "x"], "utf-8")
    assert (edges.index.tolist(), nodes) == (PATH, 4)


def test_what_would_not_fit_is_skipped_and_marked(monkeypatch):
    monkeypatch.setattr(measuring, "PROBES", (8,))
    found = survey(nodes=[9, 10**9], densities=[1], rounds=1, limit=1e-9, device="cpu")
    assert [case.skipped for case in found.cases] == [
        dict.fromkeys(EVERYONE, reason) for reason in ("time", "memory")
    ]
    assert "(memory)" in found.table().splitlines()[5]
    assert draw(found)


def test_a_contender_that_disagrees_is_not_timed(monkeypatch):
    right = peers.gather_and_scatter
    monkeypatch.setattr(peers, "gather_and_scatter", lambda *given: 1.1 * right(*given))
    with pytest.raises(AssertionError, match="not close"):
        survey(nodes=[8], densities=[0.5], device="cpu")


def test_the_automatic_choice_is_measured_against_our_backends_alone():
    case = Case(
        9, 20, 0.25, {"masked": 1, "kernels": 3, "dense": 2}, {"scatter": "time"}, "kernels"
    )
    found = Survey("a machine", 1, 8, True, "$x$.csv", [case])
    assert (case.fastest(), case.behind) == ("masked", 0.5)
    assert found.table().splitlines()[4].endswith("dense masked  kernels +50%")
    assert draw(found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 0}, "--heads"),
        ({"width": 10_000}, "--width"),
        ({"limit": 0}, "--limit"),
        ({"nodes": [0]}, "--nodes"),
        ({"densities": [30]}, "--densities"),
        ({"nodes": [10], "densities": [0.01]}, "one edge a node"),
        ({"directed": True}, "--edges"),
        ({"edges": "edges.csv", "nodes": [10]}, "leave out --edges"),
        ({"edges": "no such file.csv"}, "Cannot read"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        survey(**options)


def test_only_its_own_picture_is_replaced_unasked(tmp_path, capsys):
    picture = tmp_path / "holiday.png"
    picture.write_bytes(b"\x89PNG a beach")
    command = [*QUICK, "--nodes", "4", "--densities", "1", "-o", str(picture)]
    with pytest.raises(SystemExit):
        main(command)
    assert "--overwrite" in capsys.readouterr().err
    assert picture.read_bytes().endswith(b"beach")
    main([*command, "--overwrite"])
    main(command)
