"""A layer's tables in a state dict. Saved files rely on their names, so those never change."""

import json
import math
from collections.abc import Mapping
from hashlib import sha256
from typing import Any
from urllib.parse import quote

from torch import Tensor

from torchbp.errors import quoted
from torchbp.learning.tables import LearnedTables
from torchbp.models.factor import Key

_DIGEST_DIGITS = 12


def names_of(tables: LearnedTables) -> dict[str, Key]:
    """`KEY@DIGEST` for each distinct table, with the key by which `tables` knows it.

    The digest covers what gives the numbers their meaning and what a shape does not show: the
    variables and states on the axes of every use of the table, and where its zeros are.
    """
    model, vector, names = tables.model, tables.vector, {}
    states, factors = model.states, model.factors
    for first, keys in tables.ties.items():
        uses = sorted([[name, states[name]] for name in factors[key].scope] for key in keys)
        zeros = (vector.logs[vector.span(first)] == -math.inf).nonzero().flatten().tolist()
        digest = sha256(json.dumps([uses, zeros]).encode()).hexdigest()[:_DIGEST_DIGITS]
        # Torch takes a dot for the border between two modules.
        text = quote(str(min(keys)), safe="", errors="surrogatepass").replace(".", "%2E")
        names[f"{text}@{digest}"] = first
    return names


def views(
    tables: LearnedTables, names: Mapping[str, Key], logits: Tensor, frozen: Tensor
) -> dict[str, Tensor]:
    """Each table in its shape: part of `logits` if it is learned, else of `frozen`, `[entries]`.

    They are not copies, since weight averaging writes to a state dict in place.
    """
    found = {}
    learned_before = tables.learned.numpy().cumsum() - 1
    for name, key in names.items():
        span = tables.vector.span(key)
        entries = frozen[span]
        if tables.is_learned(key):
            entries = logits.narrow(0, int(learned_before[span.start]), len(entries))
        found[name] = entries.view(tables.shape(key))
    return found


def mismatches(
    names: Mapping[str, Key], own: Mapping[str, Tensor], saved: Mapping[str, Any]
) -> list[str]:
    """A message for each saved table that has one of the layer's keys, but another meaning."""
    keys = {_without_digest(name): key for name, key in names.items()}
    return [
        f"The saved table {quoted(keys[_without_digest(name)])} is of another model: its "
        "variables, states, zeros or ties differ."
        for name, table in saved.items()
        if _without_digest(name) in keys
        and (name not in own or getattr(table, "shape", None) != own[name].shape)
    ]


def _without_digest(name: str) -> str:
    return name.rpartition("@")[0]
