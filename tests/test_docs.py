"""The manual's code and commands run, its links lead somewhere, and its API page is true."""

import contextlib
import doctest
import gzip
import importlib
import inspect
import pkgutil
import re
import shlex
import shutil
from operator import attrgetter
from pathlib import Path

import polars as pl
import pytest
import torch
from cyclopts import MissingArgumentError
from manual import BLOCK, PAGES, ROOT, needs_pyg, run_python_block
from torch.distributed.run import parse_args as parse_torchrun

import edgewise as ew
import edgewise.bench
from edgewise.cli import app, main
from edgewise.tasks.settings import Settings

FIXTURES = ROOT / "tests/fixtures"
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

PLACEHOLDER = re.compile(r"\[?[A-Z]+\]?$")
# The names that pages may give their input files, by the fixture that stands in for them.
TABLES = {
    "nodes": ["nodes", "papers", "people"],
    "weighted": ["edges", "citations", "links"],
    "molecules": ["molecules", "measured", "candidates", "new", "library"],
    "signal": ["readings", "speeds", "latest"],
    "roads": ["roads", "sensors"],
}
# Models that a page may use without training them.
MODELS = {"churn-model": "gat", "solubility-model": "branches", "traffic-model": "series"}


def commands_in(text):
    lines = text.replace("\\\n", " ").splitlines()
    return [line for line in lines if line.split()[:1] in (["edgewise"], ["torchrun"], ["python"])]


def words_of(command):
    return shlex.split(command, comments=True)


def sample_table(fixture):
    """A fixture with the ids and the target columns that the pages name."""
    table = pl.read_csv(FIXTURES / f"{fixture}.csv", infer_schema=False)
    if fixture == "nodes":
        table = table.with_columns(topic="kind", churned="kind", label="kind")
    if fixture == "molecules":
        table = table.with_columns(solubility="weight", logp="weight", toxic="ring")
    return table.select(pl.all().replace({"007": "ann", "CCO": "CC(=O)Oc1ccccc1C(=O)O"}))


@pytest.fixture
def desk(page, tmp_path, monkeypatch):
    """Work in a folder with the files that `page` takes for granted, and keep each job short."""
    text = page.read_text()
    for fixture, names in TABLES.items():
        for name in names:
            for file in set(re.findall(rf"\b{name}\.csv(?:\.gz)?", text)):
                content = sample_table(fixture).write_csv().encode()
                (tmp_path / file).write_bytes(gzip.compress(content) if ".gz" in file else content)
    for name, fixture in MODELS.items():
        if name in text and not re.search(f'(-o |out="){name}', text):
            shutil.copytree(FIXTURES / "format-1" / fixture, tmp_path / name)
    monkeypatch.chdir(tmp_path)

    def one_epoch(self, initialise=Settings.__init__, **options):
        initialise(self, **options | {"epochs": 1})

    def small_survey(edges=None, survey=ew.bench.survey, **options):
        return survey(edges, **options | {"nodes": None if edges else [8, 16], "rounds": 1})

    monkeypatch.setattr(Settings, "__init__", one_epoch)
    monkeypatch.setattr(ew.bench, "survey", small_survey)
    monkeypatch.setattr(ew.bench.measuring, "TURN_SECONDS", 0)


def readme_variables():
    rows = dict.fromkeys(["query", "key", "value"], torch.randn(3, 4, 16))
    edge_index = torch.tensor([[0, 1], [1, 2]])
    return {"ew": ew, "edge_index": edge_index, "num_nodes": 3, **rows}


@pages
@pytest.mark.usefixtures("desk")
def test_code_and_commands_run(page):
    """In order, as a reader would run them. Commands with placeholders are only parsed."""
    torch.manual_seed(0)
    text = page.read_text()
    variables = {"__name__": page.stem} | (readme_variables() if page.parent == ROOT else {})
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if language == "python":
            if not needs_pyg(block):  # tests/pyg runs those
                run_python_block(block, page, variables)
            continue
        for command in commands_in(code):
            program, *arguments = words_of(command)
            if program == "edgewise" and not any(map(PLACEHOLDER.match, arguments)):
                main(arguments)


def check_command(command):
    synopsis = re.sub(r"\[|\]|\.\.\.", "", command).replace("--split NAME", "--split test")
    program, *arguments = words_of(re.sub(r" N\b", " 1", synopsis))
    if program == "torchrun":
        launch = parse_torchrun(arguments)
        script = ["-m"] * launch.module + [launch.training_script]
        arguments = [*script, *launch.training_script_args]
    if arguments[:2] == ["-m", "edgewise"]:
        program, arguments = "edgewise", arguments[2:]
    if program == "edgewise":
        app.parse_args(arguments, exit_on_error=False, print_error=False)
    elif found := re.match(r"(?:-m )?(benchmarks|examples)[./](\w+)", " ".join(arguments)):
        assert (ROOT / found[1] / f"{found[2]}.py").exists(), command


@pages
def test_commands_parse(page):
    """A command in running text may leave out required arguments."""
    text = page.read_text()
    for language, code in BLOCK.findall(text):
        if language != "python":
            for command in commands_in(code):
                check_command(command)
    spans = re.findall(r"`([^`]+)`", BLOCK.sub("", text))
    for command in commands_in("\n".join(" ".join(span.split()) for span in spans)):
        if " " in command:
            with contextlib.suppress(MissingArgumentError):
                check_command(command)


@pytest.mark.parametrize("package", ["graph", "ops", "nn"])
def test_code_in_docstrings(package):
    folder = Path(ew.__file__).parent / package
    found = pkgutil.walk_packages([str(folder)], f"edgewise.{package}.")
    modules = [module.name for module in found if ".triton" not in module.name]
    results = [doctest.testmod(importlib.import_module(name)) for name in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


@pages
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pages
def test_the_source_files_named_exist(page):
    folders = [ROOT / name for name in ("src", "tests", "benchmarks", "examples")]
    files = [file for folder in folders for file in folder.rglob("*.py")]
    for name in re.findall(r"`([\w/*]+\.py)`", page.read_text()):
        assert any(file.match(name) for file in files), name


def test_the_index_lists_every_page():
    listed = re.findall(r"\]\(([\w-]+\.md)\)", (ROOT / "docs/README.md").read_text())
    assert {*listed, "README.md"} == {page.name for page in PAGES}


def api_entries():
    """Each name in api.md's lists, with the parameters that it is shown with, or ""."""
    entries, owner = {}, ""
    for spans in re.findall(
        r"^ *- ((?:`[^`]+`(?:, )?)+)", (ROOT / "docs/api.md").read_text(), re.M
    ):
        for name, parameters in re.findall(r"`([\w.]+)([^`]*)`", spans):
            if name.startswith("."):
                name = owner + name
            else:
                owner = name
            assert name not in entries
            entries[name] = parameters
    return entries


def test_the_api_page_lists_exactly_the_public_names():
    public = {*ew.__all__, "tasks.Model"} - {"nn"}
    public |= {f"{part}.{name}" for part in ("nn", "bench") for name in getattr(ew, part).__all__}
    listed = set(api_entries())
    assert {name for name in listed if name.rpartition(".")[0] not in public} == public
    calls = {f"{name}.forward" for name in public if hasattr(attrgetter(name)(ew), "forward")}
    of_graphs = {f"Graph.{name}" for name in vars(ew.Graph) if not name.startswith("_")}
    assert calls | of_graphs <= listed


def test_the_api_page_gives_the_true_signatures():
    made_elsewhere = ew.Graph, ew.Block, ew.tasks.Model
    for name, shown in api_entries().items():
        owner, _, member = name.partition(".")
        on_a_graph = owner == "Graph" and member  # `num_edges` exists on instances only
        found = getattr(ew.Graph.complete(1), member) if on_a_graph else attrgetter(name)(ew)
        if not callable(found) or found in made_elsewhere:
            assert not shown, name
            continue
        parameters = inspect.signature(found).parameters.values()
        bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
        assert shown.replace('"', "'") == str(inspect.Signature(bare)), name
