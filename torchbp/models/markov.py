"""Markov networks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from torchbp.errors import ModelError
from torchbp.models.factor import Factor, as_table, check_factor, first_bad_entry
from torchbp.models.model import Labels, Model, checked_scope, state_labels
from torchbp.models.rules import Operation, Rule
from torchbp.models.structured import gate_factor


class MarkovNetwork(Model):
    """A product of non-negative factors, which need not sum to 1."""

    def __init__(self, variables: Mapping[str, Labels]) -> None:
        """`variables` gives each name its labels, or a count k for the labels "0" to "k-1"."""
        super().__init__()
        if not isinstance(variables, Mapping):
            raise ModelError('A Markov network takes a dict of variables, such as {"a": 2}.')
        for name, states in variables.items():
            self._declare(name, state_labels(name, states))

    def add_factor(self, scope: Sequence[str], table: Any = None, *, log_table: Any = None) -> int:
        """Add a factor with one axis for each variable of `scope`, and return its key."""
        key = len(self._factors)
        source = _given_table(table, log_table, f"The table of factor {key}")
        factor = Factor(self._scope(key, scope), source, log=log_table is not None)
        check_factor(key, factor, self._states)
        self._store(key, factor)
        return key

    def add_factors(
        self, scopes: Iterable[Sequence[str]], tables: Any = None, *, log_tables: Any = None
    ) -> list[int]:
        """Add many factors of one shape and return their keys. If one is invalid, none is added.

        The tables are `[factors, states of each variable...]`, or one table that all share.
        """
        first_key = len(self._factors)
        checked = [self._scope(key, scope) for key, scope in enumerate(scopes, first_key)]
        if not checked:
            return []
        log = log_tables is not None
        source = _given_table(tables, log_tables, "The stack of tables")
        stacked = source.ndim == len(checked[0]) + 1
        if stacked and len(source) != len(checked):
            raise ModelError(f"There are {len(checked)} scopes but {len(source)} tables.")
        factors = {
            first_key + row: Factor(scope, source, row if stacked else None, log)
            for row, scope in enumerate(checked)
        }
        # All are checked at once, and one by one only to name the one at fault.
        shapes = {tuple([len(self._states[name]) for name in scope]) for scope in checked}
        if shapes != {source.shape[stacked:]} or first_bad_entry(source, log) is not None:
            for key, factor in factors.items():
                check_factor(key, factor, self._states)
        self._factors.update(factors.items())
        self.revision += 1
        return list(factors)

    def add_parity(self, scope: Sequence[str], equals: int | str = 0) -> int:
        """Require the sum of `scope`, modulo 2, to be `equals`: 0, 1 or a variable.

        All the variables have two states, of which the second means 1, or true. Returns the key.
        """
        return self.add_parities([scope], [equals])[0]

    def add_parities(self, scopes: Iterable[Sequence[str]], equals: Any = 0) -> list[int]:
        """Add many parity checks, of any lengths. `equals` is one for all, or one for each."""
        scopes = list(scopes)
        equals = equals.tolist() if hasattr(equals, "tolist") else equals
        results = equals if isinstance(equals, list | tuple) else [equals] * len(scopes)
        if len(results) != len(scopes):
            raise ModelError(f"There are {len(scopes)} scopes but {len(results)} values of equals.")
        return self._add_constraints(Operation.XOR, zip(scopes, results, strict=True))

    def add_or(self, scope: Sequence[str], equals: int | str = 1) -> int:
        """Require the OR of `scope` to be `equals`: 0, 1 or a variable. Returns the key."""
        return self._add_constraints(Operation.MAX, [(scope, equals)])[0]

    def add_and(self, scope: Sequence[str], equals: int | str = 1) -> int:
        """Require the AND of `scope` to be `equals`: 0, 1 or a variable. Returns the key."""
        return self._add_constraints(Operation.MIN, [(scope, equals)])[0]

    def _add_constraints(
        self, operation: Operation, constraints: Iterable[tuple[Sequence[str], Any]]
    ) -> list[int]:
        """If one is invalid, none is added."""
        factors = {}
        for key, (names, equals) in enumerate(constraints, len(self._factors)):
            scope, what = self._scope(key, names), f"Factor {key}"
            if isinstance(equals, str):
                scope, rule = self._scope(key, [*scope, equals]), Rule(operation)
            elif not getattr(equals, "ndim", 0) and equals in (0, 1):
                rule = Rule(operation, value=int(equals))
            else:
                raise ModelError(f"{what} must equal 0, 1 or a variable, not {equals!r}.")
            factors[key] = gate_factor(rule, scope, self._states, what)
        for key, factor in factors.items():
            self._store(key, factor)
        return list(factors)

    def _scope(self, key: int, names: Sequence[str]) -> tuple[str, ...]:
        return checked_scope(names, self._states, f"The variables of factor {key}")


def _given_table(table: Any, log_table: Any, what: str) -> torch.Tensor:
    if (table is None) == (log_table is None):
        raise ModelError(f"{what} must be given exactly once: as weights or as their logs.")
    return as_table(log_table if table is None else table, what)
