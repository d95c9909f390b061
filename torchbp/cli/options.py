"""The engine, variables and observations that a command's options ask for."""

from argparse import Namespace
from typing import Any

import torch

import torchbp as tb
from torchbp.cli.arguments import ENGINES, LOOPY_OPTIONS
from torchbp.io.assignments import read_assignments

Network = tb.BayesianNetwork | tb.MarkovNetwork


def keywords(arguments: Namespace, *names: str) -> dict[str, Any]:
    """The device, the backend and `names`, where they were given. The rest keep their defaults."""
    values = {name: vars(arguments).get(name) for name in ("device", "backend", *names)}
    return {name: value for name, value in values.items() if value is not None}


def chosen_engine(arguments: Namespace, model: Network) -> Any:
    engine, dtype = getattr(tb, ENGINES[arguments.engine]), getattr(torch, arguments.dtype)
    return engine(model, dtype=dtype, **keywords(arguments, *LOOPY_OPTIONS))


def chosen_targets(arguments: Namespace, model: Network) -> list[str]:
    asked = [model.variables[model.position(name)] for name in arguments.targets]
    return list(dict.fromkeys(asked or model.variables))


def given_evidence(arguments: Namespace, model: Network) -> dict[str, str]:
    """The state of each variable in --evidence."""
    indices = read_assignments(arguments.evidence, model)
    return {name: model.states[name][index] for name, index in indices.items()}
