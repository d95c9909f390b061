"""`docs/api.md` lists every public name, no other, and the true signature of each."""

import ast
import inspect
import re
from functools import reduce
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from oracles import holmes

import torchbp as tb

PAGE = (Path(__file__).parents[1] / "docs/api.md").read_text()
# The names are in the first cell of each row: `owner.member`, with the parameters of a call.
ENTRIES = [
    entry
    for cell in re.findall(r"^\| (`.*?`) \|", PAGE, re.M)
    for entry in re.findall(r"`([\w.]+)\.(\w+)(\(.*?\))?`", cell)
]
# One package of torchbp needs these of another, so they have no underscore.
INTERNAL = {"flat_messages", "named", "numbered", "refusal", "revision", "unrounded"}


@pytest.fixture(scope="module")
def owners():
    """An object for each word that the page puts before a dot, and one of each other class."""
    net = holmes()
    engine = tb.CliqueTreeBP(net, backend="einsum")
    return {
        "tb": tb,
        "model": net,
        "net": net,
        "field": tb.MarkovNetwork({}),
        "engine": engine,
        "elimination": tb.VariableElimination(net),
        "polytree": tb.PolytreeBP(net),
        "loopy": tb.LoopyBP(net),
        "posterior": engine.marginals(),
        "assignment": engine.mpe(),
        "calibration": engine.calibrate(),
        "pearl": tb.PolytreeBP(net, backend="einsum").calibrate(),
        "cost": engine.explain(),
        "graph": engine.graph,
        "fitted": tb.fit(net, torch.zeros(1, 4, dtype=torch.int64)),
        "layer": tb.nn.BeliefLayer(net),
        "scorer": tb.BatchScorer(net),
        "picture": tb.plot.Picture(),
    }


def resolved(path, owners):
    first, *rest = path.split(".")
    return reduce(getattr, rest, owners[first])


def own_classes(value):
    kind = value if isinstance(value, type) else type(value)
    return {base for base in kind.__mro__ if base.__module__.startswith("torchbp.")}


def public_members(value):
    """Those that our classes add: not what every torch module or figure has."""
    names = {name for kind in own_classes(value) for name in vars(kind)}
    names.update(getattr(value, "__dict__", ()))
    for foreign in torch.nn.Module, Figure:
        if isinstance(value, foreign):
            names.difference_update(dir(foreign()))
    return {name for name in names if not name.startswith("_")} - INTERNAL


def normalised(parameters):
    return ast.unparse(ast.parse(f"def _{parameters}: ..."))


def plain_signature(function):
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    return re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", text)


def test_each_entry_exists_with_its_signature(owners):
    for owner, member, parameters in ENTRIES:
        value = resolved(f"{owner}.{member}", owners)
        if parameters or inspect.isroutine(value):
            assert parameters, f"{owner}.{member}"
            assert normalised(parameters) == normalised(plain_signature(value)), f"{owner}.{member}"


@pytest.mark.parametrize("module", ["tb", "tb.nn", "tb.plot"])
def test_every_export_is_listed(module, owners):
    listed = {member for owner, member, _ in ENTRIES if owner == module}
    assert listed == set(resolved(module, owners).__all__)


def test_every_member_is_listed(owners):
    for word, value in owners.items():
        # A member is listed once for a family of classes, such as the engines.
        listed = {
            member
            for owner, member, _ in ENTRIES
            if own_classes(resolved(owner, owners)) & own_classes(value)
        }
        assert word == "tb" or public_members(value) - listed == set(), word


def test_every_class_with_members_has_an_owner(owners):
    exports = [getattr(module, name) for module in (tb, tb.nn, tb.plot) for name in module.__all__]
    classes = {
        each for each in exports if isinstance(each, type) and not issubclass(each, Exception)
    }
    records = {tb.Chunk, tb.Indices, tb.Node}  # Their signatures list their members.
    assert classes - records - set(map(type, owners.values())) == set()
