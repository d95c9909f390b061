"""The notebooks run, draw pictures, and are stored fit to browse."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.importorskip("nbclient")
import nbformat

script = SimpleNamespace(**runpy.run_path(Path(__file__).parents[1] / "scripts/run_notebooks.py"))
each_notebook = pytest.mark.parametrize("path", script.NOTEBOOKS, ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def notebooks():
    with script.kernel() as client:
        return {path: script.executed(path, client) for path in script.NOTEBOOKS}


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def assert_a_picture_and_no_warning(notebook):
    outputs = outputs_of(notebook)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []


@each_notebook
def test_a_notebook_runs(path, notebooks):
    assert_a_picture_and_no_warning(notebooks[path])


@each_notebook
def test_a_notebook_is_stored_small_with_its_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    assert_a_picture_and_no_warning(notebook)
    assert path.stat().st_size < 160_000
    assert not any(cell.metadata for cell in notebook.cells)


def test_the_crf_beats_its_baseline(notebooks):
    outputs = outputs_of(notebooks[script.FOLDER / "5-denoising-with-a-crf.ipynb"])
    printed = "".join(output.get("text", "") for output in outputs)
    wrong = dict(re.findall(r"(\w+) the CRF: ([\d.]+)%", printed))
    assert float(wrong["with"]) < 0.7 * float(wrong["without"])
