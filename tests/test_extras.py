"""A feature whose library is missing names the extra that brings it."""

import sys
import tomllib
from pathlib import Path

import pytest
from oracles import holmes

import torchbp as tb

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
ENGINE = tb.CliqueTreeBP(holmes(), backend="einsum")


@pytest.mark.parametrize(
    ("library", "use"),
    [
        ("pandas", lambda: ENGINE.marginals().to_frame("pandas")),
        ("polars", lambda: ENGINE.mpe().to_frame("polars")),
        ("pgmpy", lambda: tb.to_pgmpy(holmes())),
        ("pgmpy", lambda: tb.from_pgmpy(None)),
        ("pyagrum", lambda: tb.from_pyagrum(None)),
    ],
)
def test_the_error_names_an_extra_that_has_the_library(library, use, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ModuleNotFoundError, match=rf'install "\.\[{library}\]"'):
        use()
    assert PROJECT["optional-dependencies"][library][0].startswith(library)
