"""Every example in the README, the docs and `examples/` runs, and prints what it says it does."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from torchbp.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
# A block of Python may be followed by a block marked `output`, which holds what it prints.
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```\n(?:\n```output\n(.*?)^```)?", re.M | re.S)


@pytest.fixture(autouse=True)
def in_a_copy_of_the_examples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_examples_of_a_page(page, capfd):
    names = {}
    if page.name == "from-pgmpy.md":
        pytest.importorskip("pgmpy")
    for language, code, printed in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            assert capfd.readouterr().out == printed
        for command, shown in re.findall(r"^\$ torchbp (.*)\n((?:(?!\$ ).*\n)*)", code, re.M):
            assert main(shlex.split(command)) == 0
            assert capfd.readouterr().out == shown


def test_the_examples_of_the_help(capsys, monkeypatch):
    with pytest.raises(SystemExit):
        main(["--help"])
    examples = re.findall(r"^  torchbp (.*?)(?: < .*)?$", capsys.readouterr().out, re.M)
    assert examples
    with open("examples/cases.csv") as cases:
        monkeypatch.setattr(sys, "stdin", cases)
        assert [example for example in examples if main(shlex.split(example))] == []


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, *NOTEBOOKS], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_the_first_example_scores_a_million_cases(capsys):
    runpy.run_path("examples/million_cases.py", run_name="__main__")
    assert "1,000,000 cases" in capsys.readouterr().out
