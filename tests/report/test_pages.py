"""The pages in a real browser, with names that would be markup if they were not escaped."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import edgewise as ew

FIXTURES = Path(__file__).parents[1] / "fixtures"
SAVED = FIXTURES / "format-1"
BOLD, BREAKOUT = "<b>x</b>", "</script><i>&amp;"
CHROMIUM = shutil.which("chromium")
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]

# Chooses the last option of each selector in turn, and notes what the page shows.
PROBE = """<script>
const seen = {}, look = () => document.getElementById("sources").textContent;
seen.first = look();
for (const id of ["layer", "head", "target"]) {
  const select = document.getElementById(id), before = look();
  select.selectedIndex = select.length - 1;
  select.dispatchEvent(new Event("change"));
  seen[id] = look() !== before;
}
seen.markup = document.querySelectorAll("b, i").length;
seen.lines = document.querySelectorAll(".attention").length;
seen.text = document.body.innerText;
document.body.textContent = JSON.stringify(seen);
</script>"""


def browse(explanation, tmp_path):
    if CHROMIUM is None:
        pytest.skip("no chromium on PATH")
    (page := tmp_path / "page.html").write_text(explanation.html() + PROBE, encoding="utf-8")
    flags = ["--headless", "--enable-logging=stderr", f"--user-data-dir={tmp_path}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium refuses to start as root without it
    command = [CHROMIUM, *flags, *OFFLINE, "--dump-dom", page.as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, check=True)
    assert ":CONSOLE" not in done.stderr
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", done.stdout, re.DOTALL)[1]))
    assert seen["markup"] == 0 and seen["lines"] > 0 and seen["layer"] and seen["head"]
    return seen


@pytest.fixture
def graph():
    names = {"007": BOLD, "=A1": BREAKOUT}
    nodes, edges = (
        pl.read_csv(FIXTURES / f, infer_schema=False) for f in ("nodes.csv", "weighted.csv")
    )
    more = pl.DataFrame({"source": ["7"], "target": ["007"], "weight": ["1"]})
    return (
        nodes.with_columns(pl.col("id").replace(names)),
        pl.concat([edges, more]).with_columns(pl.col("source", "target").replace(names)),
    )


def test_a_node(graph, tmp_path):
    nodes, edges = graph
    seen = browse(ew.load(SAVED / "memory").explain(nodes, edges=edges, id=BOLD), tmp_path)
    assert BOLD in seen["first"] and BREAKOUT in seen["first"]
    assert "What each memory slot read" in seen["text"]


def test_a_molecule(tmp_path):
    table = {"name": [BOLD], "smiles": ["CC(=O)Oc1ccccc1C(=O)O"]}
    seen = browse(ew.load(SAVED / "molecules").explain(table, id=BOLD), tmp_path)
    assert BOLD in seen["text"] and "O13" in seen["first"] and seen["target"]


def test_a_series(tmp_path):
    signal = pl.read_csv(FIXTURES / "signal.csv").rename({"north": BOLD, "east": BREAKOUT})
    edges = {"source": [BREAKOUT, "south"], "target": [BOLD, BOLD]}
    model = ew.train_series(signal, edges=edges, epochs=3)
    seen = browse(model.explain(signal, id=BOLD), tmp_path)
    assert BREAKOUT in seen["first"] and "slot 2" in seen["text"] and seen["target"]


def test_scores_match_a_small_change_and_attention_sums_to_one(graph):
    nodes, edges = graph
    model = ew.load(SAVED / "transformer")
    view = model.explain(nodes, edges=edges, id=BOLD).data
    for layer in view["layers"]:
        assert layer["weights"][layer["edges"][:, 1] == 0].sum(axis=0) == pytest.approx(1, abs=1e-5)

    size, row = model.inputs.columns[0], pl.col("id") == BOLD
    value = pl.col("size").cast(float)

    def mass(factor):
        scaled = pl.when(row).then(size.centre + (value - size.centre) * factor).otherwise(value)
        return model.predict(nodes.with_columns(size=scaled), edges=edges)["mass"][0]

    (target,) = (each for each in view["targets"] if each["name"] == "mass")
    slope = (mass(1.01) - mass(0.99)) / 0.02
    assert dict(target["columns"])["size"] == pytest.approx(slope, rel=0.02)
    assert target["scores"][0] == pytest.approx(np.sum([s for _, s in target["columns"]]))


def test_training_leaves_a_report(graph, tmp_path):
    nodes, edges = graph
    nodes = nodes.rename({"kind": BOLD, "mass": "$\\x$ 質量"})
    options = {"target": [BOLD, "$\\x$ 質量"], "model": "smoother", "epochs": 2}
    ew.train_nodes(nodes, edges=edges, out=tmp_path, **options)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("data:image/png") == 3 and "predicting the mean" in page
    assert BOLD not in page and html.escape(BOLD) in page
