import numpy as np
import pytest
import torch

import edgewise as ew
from edgewise.data.molecules import featurise
from examples import locality


@pytest.fixture(autouse=True)
def no_compiling():
    with ew.backend("reference"):
        yield


def test_only_the_plain_transformer_is_blind_to_where_a_group_sits():
    torch.manual_seed(0)
    batch = locality.pack([featurise("CCCCCOCC"), featurise("CCCCOCCC")], np.zeros(2))
    for kind in locality.MODELS:
        first, second = locality.Model(kind, 16).eval()(batch).tolist()
        assert (abs(first - second) < 1e-6) == (kind == locality.PLAIN)


def test_models_have_about_the_same_size():
    for kind in locality.MODELS:
        model = locality.Model(kind, locality.width_for(kind, 30_000))
        assert locality.parameters(model) == pytest.approx(30_000, rel=0.1)


def test_a_run_on_the_default_molecules_reports_and_plots(tmp_path, capsys):
    plot = tmp_path / "plot.png"
    locality.main(
        [*["--limit=30", "--epochs=2", "--seeds=2", "--parameters=2000"], f"--plot={plot}"]
    )
    out = capsys.readouterr().out
    assert "24/3/3 molecules" in out
    assert out.count("±") == 4 and "nan" not in out
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_file_is_split_as_it_says_and_scaled_by_its_training_rows(tmp_path, capsys):
    path = tmp_path / "molecules.csv"
    path.write_text("smiles,y,split\nC,1,train\nCC,5,train\nO,,train\nCO,7,val\nN,99,test\n")
    data = locality.read(path, "y", None)
    assert [part.tolist() for part in data.parts] == [[0, 1], [2], [3]]
    assert data.target.tolist() == [-1, 1, 2, 48]
    path.write_text("smiles,y\nC,1\nC(,2\n")
    with pytest.raises(SystemExit):
        locality.main([str(path)])
    assert "line 3" in capsys.readouterr().err
