"""The states of variables, from the labels that occur in the data of any rank."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from torchbp.errors import EvidenceError, quoted, suggestion
from torchbp.inference import Indices
from torchbp.learning.data import Chunk
from torchbp.learning.ranks import Ranks
from torchbp.models.columns import is_frame, named_columns
from torchbp.models.labels import is_null


class _Found(NamedTuple):
    """What one shard of the data shows."""

    labels: dict[str, dict[str, object]]  # By variable, and then by spelling.
    categorical: set[str]
    headers: set[str]


def states_in(
    chunks: Iterable[Chunk], names: list[str], ranks: Ranks
) -> dict[str, tuple[str, ...]]:
    shards = ranks.gather(_labels_in(chunks, names))
    return {name: _states_of(name, shards) for name in names}


def columns_by_name(evidence: Any) -> dict[str, Any]:
    if isinstance(evidence, Mapping):
        return {str(name): column for name, column in evidence.items()}
    cases, columns = named_columns(evidence)
    return {str(name): column if is_frame(evidence) else column[:cases] for name, column in columns}


def _labels_in(chunks: Iterable[Chunk], names: list[str]) -> _Found:
    # Imported here because Arrow and Numba are slow to load.
    from torchbp.models.encoding import encoder_of

    found: dict[str, dict[str, object]] = {name: {} for name in names}
    categorical, headers = set[str](), set[str]()
    for chunk in chunks:
        _refuse_indices([chunk.evidence])
        columns = columns_by_name(chunk.evidence)
        headers |= columns.keys()
        wanted = {name: columns[name] for name in names if name in columns}
        _refuse_indices(wanted.values())
        cases, named = named_columns(wanted)
        for name, (_, column) in zip(wanted, named, strict=True):
            if type(getattr(column, "dtype", None)).__name__ in ("CategoricalDtype", "Enum"):
                categorical.add(name)
                labels = list(column.dtype.categories)
            else:
                labels = [
                    piece.labels[code]
                    for piece in encoder_of(column)(0, cases)
                    for code in np.unique(piece.codes[piece.codes >= 0])
                ]
            found[name] |= {_spelling(label): label for label in labels if not is_null(label)}
    return _Found(found, categorical, headers)


def _states_of(name: str, shards: list[_Found]) -> tuple[str, ...]:
    labels = {text: label for shard in shards for text, label in shard.labels[name].items()}
    if not labels:
        headers = {header for shard in shards for header in shard.headers}
        hint = "" if name in headers else suggestion(name, sorted(headers))
        raise EvidenceError(
            f"The data has no values for {quoted(name)}.{hint} If it is latent, give its "
            f"states: states={{{quoted(name)}: 2}}."
        )
    # Categories that each shard made from its own few values give no order for them all.
    for shard in shards:
        if name in shard.categorical and len(shard.labels[name]) == len(labels):
            return tuple(shard.labels[name])
    return _in_order(labels)


def _refuse_indices(parts: Iterable[object]) -> None:
    if any(isinstance(part, torch.Tensor | Indices) for part in parts):
        raise EvidenceError(
            "Tensors hold state indices, which do not show what the states are. "
            "Give the states in states=, or the data as labels."
        )


def _spelling(label: object) -> str:
    if isinstance(label, bytes):
        return label.decode(errors="replace")
    if isinstance(label, str):
        return str.__str__(label)
    # An integer column turns to floats when it gains a null.
    return str(label).removesuffix(".0")


def _in_order(labels: dict[str, Any]) -> tuple[str, ...]:
    numeric = all(isinstance(label, Real) for label in labels.values())
    return tuple(sorted(labels, key=labels.__getitem__ if numeric else str))
