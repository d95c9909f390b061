"""The tables that come with a call: likelihoods, and stand-ins for the model's own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbp.errors import EvidenceError, quoted
from torchbp.inference.precision import HUGE_LOG
from torchbp.models import Model
from torchbp.models.factor import (
    Key,
    as_table,
    describe_place,
    entry_rule,
    first_bad_entry,
    table_shape,
)
from torchbp.models.model import require_table


class Role(NamedTuple):
    """All that a plan needs to know of a given table."""

    variables: tuple[int, ...]
    log: bool
    replaces: Key | None = None  # None for likelihoods: a row of states for each of `variables`.
    per_case: bool = True


@dataclass(slots=True)
class GivenTable:
    what: str  # For messages, such as 'likelihoods["rain"]'.
    role: Role
    values: Tensor  # [cases, entries], or [1, entries] without a batch axis
    cases: int | None
    towers: bool = False  # Whether a check has found a huge positive log.

    def rows(self, start: int, stop: int) -> Tensor:
        """`[stop - start, entries]`, or `[1, entries]` without a batch axis."""
        return self.values if self.cases is None else self.values[start:stop]

    def check(self, start: int, stop: int, model: Model) -> None:
        rows = self.rows(start, stop)
        if _is_ordinary(rows, self.role.log):
            return
        if (index := first_bad_entry(rows, self.role.log)) is not None:
            place = "" if self.cases is None else f"Case {start + index[0]}: "
            raise EvidenceError(
                f"{place}{self.what} holds {rows[index].item():g} at "
                f"({self._describe(index[1], model)}). {entry_rule(self.role.log)}"
            )
        self.towers = True

    def _describe(self, entry: int, model: Model) -> str:
        names = [model.variables[variable] for variable in self.role.variables]
        if self.role.replaces is None:
            return [f"{name}={state}" for name in names for state in model.states[name]][entry]
        factor = model.factors[self.role.replaces]
        index = np.unravel_index(entry, table_shape(factor, model.states))
        return describe_place(factor, list(map(int, index)), model.states)


def _is_ordinary(entries: Tensor, log: bool) -> bool:
    return first_bad_entry(entries, log, HUGE_LOG if log else np.inf) is None


def checked_rows(tables: Sequence[GivenTable], start: int, stop: int, model: Model) -> list[Tensor]:
    """`[stop - start, entries]` of each table."""
    # Each look at a card has to be waited for, so its tables are first looked at together.
    together: dict[tuple[torch.device, bool], list[GivenTable]] = {}
    for table in tables:
        if table.values.is_cpu:
            table.check(start, stop, model)
        else:
            together.setdefault((table.values.device, table.role.log), []).append(table)
    for (_, log), group in together.items():
        entries = [table.rows(start, stop).detach().flatten() for table in group]
        if not _is_ordinary(torch.cat(entries) if len(group) > 1 else entries[0], log):
            for table in group:
                table.check(start, stop, model)
    return [table.rows(start, stop).expand(stop - start, -1) for table in tables]


def parse_given_tables(
    model: Model, likelihoods: Any, log_likelihoods: Any, tables: Any
) -> list[GivenTable]:
    return [
        *_likelihoods(model, likelihoods, log=False),
        *_likelihoods(model, log_likelihoods, log=True),
        *_stand_ins(model, tables),
    ]


def _likelihoods(model: Model, given: Any, log: bool) -> Iterator[GivenTable]:
    keyword = "log_likelihoods" if log else "likelihoods"
    if isinstance(given, Mapping):
        for name, values in given.items():
            role = Role((model.position(name),), log)
            yield _given(f"{keyword}[{quoted(name)}]", role, values, [len(model.states[str(name)])])
    elif given is not None:
        role = Role(tuple(range(len(model.variables))), log)
        yield _given(keyword, role, given, [sum(map(len, model.states.values()))])


def _stand_ins(model: Model, tables: Any) -> Iterator[GivenTable]:
    if tables is None:
        return
    if not isinstance(tables, Mapping):
        raise EvidenceError("tables= takes a dict from the key of a table to its stand-in.")
    for key, values in tables.items():
        require_table(model, key, EvidenceError)
        factor = model.factors[key]
        if factor.rule is not None and not factor.rule.noisy:
            raise EvidenceError(
                f"tables= cannot replace {quoted(key)}: OR, AND and parity have no parameters."
            )
        role = Role(tuple(map(model.position, factor.scope)), factor.log, key)
        shape = list(table_shape(factor, model.states))
        yield _given(f"tables[{quoted(key)}]", role, values, shape)


def _given(what: str, role: Role, given: Any, shape: list[int]) -> GivenTable:
    values = as_table(given, what, EvidenceError)
    if list(values.shape) == shape:
        role = role._replace(per_case=role.replaces is None)
        return GivenTable(what, role, values.reshape(1, -1), None)
    if list(values.shape[1:]) != shape:
        batched = ", ".join(map(str, ["cases", *shape]))
        raise EvidenceError(
            f"{what} has shape {list(values.shape)}, but needs {shape} or [{batched}]."
        )
    return GivenTable(
        what, role, values.reshape(len(values), values.shape[1:].numel()), len(values)
    )
