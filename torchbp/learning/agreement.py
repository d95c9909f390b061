"""What the ranks of one fit must have in common, in a form that is small enough to exchange."""

import hashlib
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torchbp.learning.tables import LearnedTables
from torchbp.models import Model

# These change how a rank gets its counts, and not what they are.
_OWN_OPTIONS = ("device", "backend", "memory_limit")


def problem_parts(model: Model, tables: LearnedTables, pseudo_counts: Tensor) -> dict[str, object]:
    factors = [(key, f.scope, f.rule) for key, f in model.factors.items()]
    structure = list(model.states.items()), factors, tables.ties
    return {
        "the model's structure": _digest([repr(structure).encode()]),
        # As given, since two kinds of processor may round their logs differently.
        "the starting tables": _digest(_bytes(model.tables[key].double()) for key in tables.ties),
        "learn": _digest([_bytes(tables.learned)]),
        "prior": _digest([_bytes(pseudo_counts)]),
    }


def option_parts(options: Mapping[str, Any]) -> dict[str, object]:
    """An option that is no plain value, such as a graph, is known only by its type."""
    plain = str | Real | torch.dtype | None
    return {
        name: value if isinstance(value, plain) else type(value).__name__
        for name, value in options.items()
        if name not in _OWN_OPTIONS
    }


def _bytes(values: Tensor) -> bytes:
    return values.numpy(force=True).tobytes()


def _digest(pieces: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()
