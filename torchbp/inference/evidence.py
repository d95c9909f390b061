"""Hard evidence in each of its forms, as columns of state indices."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import compress
from operator import or_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbp.errors import EvidenceError, listed
from torchbp.inference.machine import is_transformed
from torchbp.inference.transfer import joined
from torchbp.models import Model
from torchbp.models.columns import LabelColumns, is_frame
from torchbp.models.labels import UNOBSERVED, state_index

_SIGNED = (torch.int64, torch.int32, torch.int16, torch.int8)
# Rows looked at in one go when searching for columns that are never observed.
_FIRST_LOOK, _LATER_LOOKS = 256, 65_536


@dataclass(frozen=True, slots=True)
class Indices:
    """Says that a dict's tensors hold state indices, even where labels are integers too."""

    columns: Mapping[str, Any]


class Evidence(NamedTuple):
    variables: tuple[int, ...]  # Of each column.
    cases: int | None  # None without a batch axis; there is then one row.
    read: Callable[[int, int], Tensor]  # Rows `start` to `stop`, as [cases, columns].
    tensor: Tensor | None = None  # All the rows, where the user gave them as one tensor.
    on_host: bool = True  # Whether `read` gives CPU tensors.


def parse_evidence(evidence: Any, model: Model) -> Evidence:
    if evidence is None:
        evidence = {}
    if isinstance(evidence, Indices):
        return _from_dict(_index_columns(evidence), model, declared=True)
    if isinstance(evidence, Tensor):
        return _from_tensor(evidence, model)
    if isinstance(evidence, dict | Mapping):
        return _from_dict(evidence, model, declared=False)
    if isinstance(evidence, list | tuple) or is_frame(evidence):
        return _from_labels(evidence, model)
    raise EvidenceError(
        f"Evidence cannot be a {type(evidence).__name__}. Give labels as a dict, a list of dicts "
        "or a data frame, or state indices as an integer torch tensor."
    )


def common_length(lengths: Iterable[tuple[str, int | None]]) -> int | None:
    """The number of cases on which every named input with a batch axis agrees."""
    first, cases = "", None
    for name, length in lengths:
        if cases is None:
            first, cases = name, length
        elif length not in (None, cases):
            raise EvidenceError(
                f"The batch lengths differ: {cases:,} for {first} and {length:,} for {name}."
            )
    return cases


def observed_columns(indices: Tensor) -> list[int]:
    """The columns in which some case has an observation. Most batches show it in a few rows."""
    seen = (_signed(indices[:_FIRST_LOOK]) != UNOBSERVED).any(0).tolist()
    # A card reads all the rest in less time than it takes to answer many questions.
    length = _LATER_LOOKS if indices.is_cpu else max(len(indices), 1)
    for start in range(_FIRST_LOOK, len(indices), length):
        if all(seen):
            break
        lowest, highest = _extremes(_signed(indices[start : start + length]))
        here = ((lowest != UNOBSERVED) | (highest != UNOBSERVED)).tolist()
        seen = list(map(or_, seen, here))
    return list(compress(range(len(seen)), seen))


def check_indices(indices: Tensor, evidence: Evidence, model: Model, first_case: int) -> None:
    """Refuse an index out of range. Backends take one for a contradiction, so look only then."""
    names = [model.variables[variable] for variable in evidence.variables]
    counts = torch.tensor([len(model.states[name]) for name in names], device=indices.device)
    if not indices.numel():
        return
    lowest, highest = _extremes(indices)
    if ((lowest < UNOBSERVED) | (highest >= counts)).any():
        row, column = ((indices < UNOBSERVED) | (indices >= counts)).nonzero()[0].tolist()
        place = "" if evidence.cases is None else f"Case {first_case + row}: "
        raise EvidenceError(
            f"{place}the index {int(indices[row, column])} is out of range for {names[column]}, "
            f"whose states are 0 to {int(counts[column]) - 1}. An unobserved cell is -1."
        )


def _extremes(indices: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's least and greatest. On int64, NumPy is ten times as fast as torch."""
    if not indices.is_cpu or is_transformed():
        return indices.amin(0), indices.amax(0)
    # Short rows are joined, since NumPy starts a loop for each.
    fold = math.gcd(len(indices), 32) if indices.is_contiguous() else 1
    rows = indices.numpy().reshape(len(indices) // fold, -1)
    lowest, highest = rows.min(0).reshape(fold, -1).min(0), rows.max(0).reshape(fold, -1).max(0)
    return torch.from_numpy(lowest), torch.from_numpy(highest)


def _index_columns(evidence: Indices) -> dict[str, Tensor]:
    try:
        return {
            name: column if isinstance(column, Tensor) else torch.as_tensor(column, device="cpu")
            for name, column in evidence.columns.items()
        }
    except (AttributeError, RuntimeError, TypeError, ValueError) as cause:
        raise EvidenceError(
            f"Indices takes a dict of integer tensors, with -1 for unobserved: {cause}"
        ) from None


def _from_tensor(indices: Tensor, model: Model) -> Evidence:
    count = len(model.variables)
    _check_integer(indices, "The evidence tensor")
    if indices.ndim not in (1, 2) or indices.shape[-1] != count:
        raise EvidenceError(
            f"The evidence tensor has shape {list(indices.shape)}, but needs [cases, {count}] or "
            f"[{count}]: a column for each of the model's variables, with -1 for unobserved."
        )
    cases, rows = (len(indices), indices) if indices.ndim == 2 else (None, indices[None])
    return Evidence(
        tuple(range(count)), cases, lambda start, stop: _signed(rows[start:stop]), rows, rows.is_cpu
    )


def _from_labels(data: Any, model: Model) -> Evidence:
    columns = LabelColumns(data, model)
    return Evidence(
        columns.variables, columns.cases, lambda *span: torch.from_numpy(columns.indices(*span))
    )


def _from_dict(evidence: Mapping[Any, Any], model: Model, declared: bool) -> Evidence:
    names, states = model.variables, model.states
    scalars: dict[int, int] = {}
    tensors: dict[int, Tensor] = {}
    sequences: dict[int, Any] = {}
    for key, value in evidence.items():
        name = names[variable := model.position(key)]
        if variable in scalars or variable in tensors or variable in sequences:
            raise EvidenceError(f"The evidence names {name} twice.")
        if isinstance(value, str) or not hasattr(value, "__len__"):
            scalars[variable] = state_index(name, states[name], value)
        elif isinstance(value, Tensor):
            _check_column(value, name, () if declared else states[name])
            tensors[variable] = value
        elif getattr(value, "ndim", 1) == 0:
            scalars[variable] = state_index(name, states[name], value[()])
        else:
            sequences[variable] = value

    constant = sorted([variable for variable in scalars if scalars[variable] != UNOBSERVED])
    row = torch.from_numpy(np.array([[scalars[variable] for variable in constant]], np.int64))
    if not tensors and not sequences:
        return Evidence(tuple(constant), None, lambda start, stop: row)
    lengths = [
        (names[v], len(c)) for v, c in (tensors | sequences).items() if getattr(c, "ndim", 1)
    ]
    cases = common_length(lengths)
    labels = _from_labels({names[v]: column for v, column in sequences.items()}, model)
    if not tensors and not constant:
        return labels

    elsewhere = [column.device for column in tensors.values() if not column.is_cpu]

    def read(start: int, stop: int) -> Tensor:
        columns = [*labels.read(start, stop).T] if sequences else []
        columns += [column[start:stop] if column.ndim else column for column in tensors.values()]
        columns = [_signed(column).expand(stop - start) for column in (*columns, *row[0])]
        if elsewhere:
            return joined(columns, elsewhere[0]).view(len(columns), stop - start).T
        return torch.stack(columns).T

    return Evidence((*sequences, *tensors, *constant), cases, read, on_host=not elsewhere)


def _check_column(column: Tensor, name: str, labels: tuple[str, ...]) -> None:
    _check_integer(column, f"The tensor for {name}")
    if column.ndim > 1:
        raise EvidenceError(f"The tensor for {name} has shape {list(column.shape)}, not [cases].")
    numbers = [_whole_number(label) for label in labels]
    if any(number not in (None, index) for index, number in enumerate(numbers)):
        raise EvidenceError(
            f"A tensor for {name} could hold labels or indices: its states are {listed(labels)}. "
            "Wrap the dict in torchbp.Indices for indices, or give a list or an array of labels."
        )


def _whole_number(label: str) -> float | None:
    try:
        return float(label) if float(label).is_integer() else None
    except ValueError:
        return None


def _check_integer(indices: Tensor, what: str) -> None:
    if indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise EvidenceError(
            f"{what} is {indices.dtype}, but state indices are integers. "
            "Soft evidence goes in likelihoods=."
        )


def _signed(indices: Tensor) -> Tensor:
    return indices if indices.dtype in _SIGNED else indices.long()
