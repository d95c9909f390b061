"""What Bayesian and Markov networks share: named variables and keyed tables."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Set
from copy import copy
from functools import lru_cache
from numbers import Integral
from types import MappingProxyType
from typing import Any, Self

import torch

from torchbp.errors import (
    EvidenceError,
    ModelError,
    TorchBPError,
    listed,
    quoted,
    require_option,
    suggestion,
)
from torchbp.models.factor import Factor, Key, as_table, check_factor, describe_table
from torchbp.models.notebook import model_html

Labels = int | Iterable[object]  # A count k stands for "0" to "k-1".

# Every state has a label, so a mistyped count would otherwise fill memory with strings.
MOST_STATES = 1_000_000


class Model:
    """Discrete variables and a product of tables over them."""

    def __init__(self) -> None:
        self._states: dict[str, tuple[str, ...]] = {}
        self._positions: dict[str, int] = {}
        self._variables: tuple[str, ...] = ()
        self._factors: dict[Key, Factor] = {}
        # Counts additions and replacements. Edits in place are found by comparing values.
        self.revision = 0

    @property
    def variables(self) -> tuple[str, ...]:
        """The names, in declaration order."""
        if len(self._variables) != len(self._states):
            self._variables = tuple(self._states)
        return self._variables

    @property
    def states(self) -> Mapping[str, tuple[str, ...]]:
        """Each variable's labels, in declared order."""
        return MappingProxyType(self._states)

    @property
    def factors(self) -> Mapping[Key, Factor]:
        """Each table together with its scope."""
        return MappingProxyType(self._factors)

    @property
    def tables(self) -> "Tables":
        """The tables as they were given. Assign to a key to replace one."""
        return Tables(self)

    def position(self, name: object) -> int:
        """The place of a variable in `variables`. An integer finds the name spelled like it."""
        position = self._positions.get(str(name))
        if position is None:
            hint = suggestion(name, self._states) or f" It has {listed(self._states) or 'none'}."
            raise EvidenceError(f"{quoted(name)} is not a variable of the model.{hint}")
        return position

    def with_tables(self, tables: Mapping[Key, Any]) -> Self:
        """A copy that owns its tables, in float64 and without gradients, with `tables` written in.

        Tied tables stay tied, and so change together. A table of logs takes logs.
        """
        require_option("tables", tables, isinstance(tables, Mapping), "a dict by key")
        model = self._copy()
        sources: dict[tuple[int, bool, bool], torch.Tensor] = {}
        for key, factor in self._factors.items():
            if (tie := (id(factor.source), factor.log, factor.normalize)) not in sources:
                source = factor.source if factor.recipe is None else factor.table
                sources[tie] = source.detach().to(torch.float64, copy=True)
            model._factors[key] = factor._replace(source=sources[tie], recipe=None)
        for key, table in tables.items():
            tied = model._factors.get(key)
            model.tables[key] = table
            assert tied is not None
            tied.table.copy_(model.tables[key].detach())
            model._factors[key] = tied
        return model

    def __repr__(self) -> str:
        kind = type(self).__name__
        return f"<{kind}: {len(self._states)} variables, {len(self._factors)} tables>"

    def _repr_html_(self) -> str:
        return model_html(self)

    def _copy(self) -> Self:
        """A model that shares this one's tensors, and nothing else."""
        model = copy(self)
        vars(model).update({name: copy(value) for name, value in vars(self).items()})
        return model

    def _declare(self, name: str, labels: tuple[str, ...]) -> None:
        self._positions[name] = len(self._states)
        self._states[name] = labels
        self.revision += 1

    def _store(self, key: Key, factor: Factor) -> None:
        self._factors[key] = factor
        self.revision += 1


class Tables(Mapping[Key, torch.Tensor]):
    """A model's tables by key. One can be replaced, but none added or removed."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def __getitem__(self, key: Key) -> torch.Tensor:
        return self._model._factors[key].table

    def __setitem__(self, key: Key, table: Any) -> None:
        model = self._model
        require_table(model, key)
        old = model._factors[key]
        source = as_table(table, describe_table(key, old.scope))
        new = old._replace(source=source, row=None, recipe=None)
        check_factor(key, new, model._states)
        model._store(key, new)

    def __iter__(self) -> Iterator[Key]:
        return iter(self._model._factors)

    def __len__(self) -> int:
        return len(self._model._factors)

    def __repr__(self) -> str:
        return f"<tables of {listed(self)}>"


def require_network(model: object, user: str) -> None:
    if not isinstance(model, Model):
        raise ModelError(f"{user} needs a network, not a {type(model).__name__}.")


def require_table(
    model: Model, key: Any, error: type[TorchBPError] = ModelError, place: str = ""
) -> None:
    if not isinstance(key, Hashable) or key not in model._factors:
        hint = suggestion(key, model._factors)
        raise error(f"{place}The model has no table {quoted(key)}.{hint}")


def state_labels(name: str, states: Labels) -> tuple[str, ...]:
    """The labels of a new variable, from a list of them or from their count."""
    if not isinstance(name, str) or not name:
        raise ModelError(f"A variable's name must be a string that is not empty, not {name!r}.")
    if isinstance(states, int | Integral):
        if int(states) > MOST_STATES:
            raise ModelError(f"{name} has {states:,} states, and the limit is {MOST_STATES:,}.")
        if int(states) > 0:
            return _numbered(int(states))
        states = ()
    if isinstance(states, str | Set) or not isinstance(states, Iterable):
        raise ModelError(f"The states of {name} must be a count or a list, not {states!r}.")
    labels = tuple(map(str, states.tolist() if isinstance(states, torch.Tensor) else states))
    if not labels:
        raise ModelError(f"{name} has no states. A variable needs at least one.")
    if (label := first_repeated(labels)) is not None:
        raise ModelError(f"{name} has the state {quoted(label)} twice.")
    return labels


@lru_cache(maxsize=16)
def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def checked_scope(names: Iterable[str], known: Mapping[str, object], owner: str) -> tuple[str, ...]:
    """`names` as a tuple of distinct, declared variables. A lone string is one name."""
    usual = type(names) in (tuple, list)
    if not usual and (isinstance(names, Set) or not isinstance(names, Iterable)):
        raise ModelError(
            f"{owner} must be a list of names in the order of the axes, not {names!r}."
        )
    scope = (names,) if isinstance(names, str) else tuple(map(str, names))
    for name in scope:
        if name not in known:
            hint = suggestion(name, known) or " Declare it first."
            raise ModelError(f"{owner} include {quoted(name)}, which is not a variable.{hint}")
    if (repeated := first_repeated(scope)) is not None:
        raise ModelError(f"{owner} include {quoted(repeated)} twice.")
    return scope


def first_repeated(items: tuple[str, ...]) -> str | None:
    return None if len(set(items)) == len(items) else Counter(items).most_common(1)[0][0]
