"""Imports run in one direction, as `docs/architecture.md` says."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import torchbp

ROOT = Path(torchbp.__file__).parent
EVERYWHERE = {"collector", "errors", "jit"}
MAY_IMPORT = {
    "graphs": set(),
    "plan": {"graphs"},
    "backends": {"graphs", "plan"},
    "models": {"graphs"},
    "inference": {"graphs", "plan", "backends", "models"},
    "io": {"models"},
    "learning": {"inference", "models"},
    "nn": {"inference", "learning", "models"},
    "scoring": {"inference", "io", "models"},
    "plot": {*torchbp.__all__},
    "cli": {"io", "plot", *torchbp.__all__},
}


def imports_of(package):
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, path
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_package_has_a_rule():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(MAY_IMPORT)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_what_it_may(package):
    used = {name.split(".")[1] for name in imports_of(package) if name.startswith("torchbp.")}
    assert used <= MAY_IMPORT[package] | EVERYWHERE | {package}


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import torchbp", "torch numba numpy"),
        ("import torchbp.plan.lowering, torchbp.plan.annealing", "torch"),
        ("from torchbp import CliqueTreeBP, load", "numba pyarrow pandas narwhals"),
        ("from torchbp import BatchScorer", "ray"),
    ],
)
def test_heavy_libraries_load_only_when_needed(statement, absent):
    program = f"{statement}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not set(absent.split()) & set(loaded)
