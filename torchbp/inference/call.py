"""One call's inputs, checked against the model and read a chunk at a time."""

from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbp.errors import EvidenceError, ImpossibleEvidenceError, listed
from torchbp.graphs.elimination import Scope
from torchbp.inference.evidence import (
    Evidence,
    check_indices,
    common_length,
    observed_columns,
    parse_evidence,
)
from torchbp.inference.given_tables import GivenTable, Role, checked_rows, parse_given_tables
from torchbp.inference.table_vector import BoundVector
from torchbp.inference.transfer import joined, streamed, to_device
from torchbp.models import Model
from torchbp.models.labels import UNOBSERVED
from torchbp.models.model import first_repeated

# With every marginal asked for nothing is barren, so only a large batch repays a look for columns
# that are never observed.
_CASES_WORTH_A_LOOK = 4096


class Call:
    # Whether log totals may lose a constant that depends on the tables alone, not on the evidence.
    relative = False
    numbers: Tensor | None = None  # Of its cases, in the call that they were taken from.

    def __init__(
        self,
        model: Model,
        evidence: Any,
        *,
        likelihoods: Any = None,
        log_likelihoods: Any = None,
        tables: Any = None,
        messages: Any = None,
        vector: BoundVector | None = None,
    ) -> None:
        self.model = model
        self.evidence = parse_evidence(evidence, model)
        self.cases = self.evidence.cases
        self.rows = 1 if self.cases is None else self.cases
        self.messages, self.vector = messages, vector
        self.keeps_barren = vector is not None and vector.keeps_barren
        self.generator: torch.Generator | None = None
        self.given: list[GivenTable] = []
        self.roles: tuple[Role, ...] = ()
        if likelihoods is not None or log_likelihoods is not None or tables is not None:
            self.given = parse_given_tables(model, likelihoods, log_likelihoods, tables)
            self.roles = tuple([table.role for table in self.given])
            lengths = [(table.what, table.cases) for table in self.given]
            self.cases = common_length([("the evidence", self.cases), *lengths])
            self.rows = 1 if self.cases is None else self.cases

    def __getstate__(self) -> dict[str, Any]:
        """A `Calibration` keeps its call. The reader of the evidence is a closure."""
        indices = self.evidence.read(0, 1 if self.evidence.cases is None else self.evidence.cases)
        evidence = self.evidence._replace(read=partial(_rows_of, indices))
        return self.__dict__ | {"evidence": evidence}

    def __copy__(self) -> "Call":
        call = object.__new__(Call)
        call.__dict__.update(self.__dict__)
        return call

    def widen(self, what: str, cases: int | None) -> None:
        """Take in one more input, which may have a batch axis."""
        self.cases = common_length([("the evidence", self.cases), (what, cases)])
        self.rows = 1 if self.cases is None else self.cases

    def resumed(self, messages: Any) -> "Call":
        call = copy(self)
        call.messages = messages
        return call

    def taken(
        self, cases: Tensor, indices: Tensor, variables: tuple[int, ...] | None = None
    ) -> "Call":
        """Some of the cases, perhaps repeated, with their checked `indices` in the same columns as
        this call's unless `variables` names others."""
        call = copy(self)
        call.cases = call.rows = len(cases)
        call.numbers = cases
        in_order = indices if self.evidence.tensor is not None and variables is None else None
        variables = self.evidence.variables if variables is None else variables
        call.evidence = Evidence(
            variables, call.rows, lambda start, stop: indices[start:stop], in_order, indices.is_cpu
        )
        devices = {table.values.device for table in self.given if table.cases is not None}
        chosen = {device: to_device(cases, device) for device in devices}
        call.given = [
            table
            if table.cases is None
            else replace(table, values=table.values[chosen[table.values.device]], cases=call.rows)
            for table in self.given
        ]
        return call

    def checked_indices(self, start: int, stop: int) -> Tensor:
        """After checking all the inputs of these cases, while their numbers are still known."""
        check_indices(indices := self.indices(start, stop), self.evidence, self.model, start)
        checked_rows(self.given, start, stop, self.model)
        return indices

    def uniform(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        source = device if self.generator is None else self.generator.device
        draws = torch.rand(shape, generator=self.generator, dtype=dtype, device=source)
        return to_device(draws, device)

    def working_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Rounding a float64 input to float32 could turn a small entry to zero unnoticed."""
        wide = [t for t in self.given if t.role.per_case and t.values.dtype == torch.float64]
        return torch.float64 if wide else dtype

    def observed(self, targets: tuple[Scope, ...]) -> tuple[int, ...]:
        """The variable of each column of indices, or -1 where no case observes it."""
        variables, indices = self.evidence.variables, self.evidence.tensor
        if (
            indices is None
            or self.keeps_barren
            or (len(targets) == len(variables) and self.rows < _CASES_WORTH_A_LOOK)
        ):
            return variables
        seen = set(observed_columns(indices))
        return tuple([variable if variable in seen else -1 for variable in variables])

    def indices(self, start: int, stop: int) -> Tensor:
        """`[stop - start, columns]`"""
        if self.evidence.cases is not None:
            return self.evidence.read(start, stop)
        row = self.evidence.read(0, 1)
        return row if stop - start == 1 else row.expand(stop - start, -1)

    def indices_on(self, device: torch.device, start: int, stop: int) -> Tensor:
        """The same, on a device."""
        _, cases, read, _, on_host = self.evidence
        if device.type == "cpu" or not on_host:
            return self.indices(start, stop).to(device)
        if cases is None:
            return to_device(read(0, 1), device).expand(stop - start, -1)
        return streamed(read, start, stop, len(self.evidence.variables), device)

    def in_model_order(self, indices: Tensor) -> Tensor:
        """The same with a column for every variable."""
        if self.evidence.tensor is not None:
            return indices
        full = indices.new_full((indices.shape[0], len(self.model.variables)), UNOBSERVED)
        columns = torch.from_numpy(np.array(self.evidence.variables, np.int64))
        return full.index_copy_(1, to_device(columns, full.device), indices)

    def shared(self, model_tables: Tensor) -> Tensor:
        """The model's vector of tables, followed by the stand-ins that all cases share."""
        if not (own := [table for table in self.given if not table.role.per_case]):
            return model_tables
        rows = [row[0] for row in checked_rows(own, 0, 1, self.model)]
        return joined([model_tables, *rows], model_tables.device)

    def varying(self, model_tables: np.ndarray) -> np.ndarray:
        """The same for which entries need a gradient."""
        own = [table.values for table in self.given if not table.role.per_case]
        return np.concatenate([model_tables, *[np.full(t.numel(), t.requires_grad) for t in own]])

    def per_case(self, start: int, stop: int, device: torch.device) -> Tensor | None:
        """`[stop - start, columns]`, or None where there are no columns."""
        if not (tables := [table for table in self.given if table.role.per_case]):
            return None

        def read(start: int, stop: int) -> Tensor:
            return joined(checked_rows(tables, start, stop, self.model), device)

        from_host = sum([table.values.shape[1] for table in tables if table.values.is_cpu])
        return streamed(read, start, stop, from_host, device) if from_host else read(start, stop)

    def names(self, variables: Iterable[int]) -> tuple[str, ...]:
        """Hidden variables have none, and are left out."""
        names = self.model.variables
        return tuple([names[variable] for variable in variables if variable < len(names)])

    def impossible(self) -> ImpossibleEvidenceError:
        names = [self.model.variables[variable] for variable in self.evidence.variables]
        pairs = zip(names, self.indices(0, 1)[0].tolist(), strict=True)
        parts = [f"{name}={self.model.states[name][i]}" for name, i in pairs if i != UNOBSERVED]
        parts += [table.what for table in self.given]
        if not parts:
            return ImpossibleEvidenceError("The model gives every assignment probability zero.")
        return ImpossibleEvidenceError(f"The evidence has probability zero: {listed(parts)}.")


def _rows_of(indices: Tensor, start: int, stop: int) -> Tensor:
    return indices[start:stop]


def parse_variables(variables: Iterable[str] | str, model: Model, what: str) -> tuple[int, ...]:
    if not isinstance(variables, Iterable | int):
        raise EvidenceError(f"{what} takes a list of variables' names, not {variables!r}.")
    names = (variables,) if isinstance(variables, str | int) else tuple(variables)
    positions = tuple(map(model.position, names))
    if (repeated := first_repeated(tuple(map(str, names)))) is not None:
        raise EvidenceError(f"{what} names {repeated} twice.")
    return positions
