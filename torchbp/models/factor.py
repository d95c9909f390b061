"""One table of a model, and what makes it valid."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from torchbp.errors import ModelError, TorchBPError, listed
from torchbp.models.rules import Rule

Key = str | int
States = Mapping[str, Sequence[str]]

# How far from 1 the sum of a CPT row may be and still count as rounding. The small excess admits
# a row that sums to 0.98 or 1.02 on paper.
ROW_TOLERANCE = 0.02 + 1e-7

# Up to this size a loop in Python takes less time than the calls into torch that it replaces.
_FEW_CELLS = 128


class Factor(NamedTuple):
    """A table over `scope`. It refers to the user's own tensor, so edits and gradients reach it."""

    scope: tuple[str, ...]
    source: torch.Tensor
    row: int | None = None  # Where `source` stacks many tables, this one's place on the first axis.
    log: bool = False
    conditional: bool = False  # A CPT, whose rows queries renormalise.
    normalize: bool = False  # The rows of the CPT are weights, with any positive sum.
    rule: Rule | None = None  # Of a structured factor, whose table holds just its parameters.
    # Where those come from tensors that require grad, this makes them anew, since an optimiser
    # changes such tensors in place. `source` is then only their first value.
    recipe: Callable[[], torch.Tensor] | None = None

    @property
    def table(self) -> torch.Tensor:
        if self.recipe is not None:
            return self.recipe()
        return self.source if self.row is None else self.source[self.row]


def as_table(values: Any, what: str, error: type[TorchBPError] = ModelError) -> torch.Tensor:
    """`values` as a floating-point tensor, sharing memory with a tensor or array where it can."""
    if type(values) is np.ndarray and values.dtype == np.float64 and values.flags.carray:
        return torch.from_numpy(values)
    if isinstance(values, torch.Tensor):
        if values.is_complex() or values.layout != torch.strided:
            raise error(f"{what} must be a dense tensor of real numbers.")
        return values if values.is_floating_point() else values.double()
    if isinstance(values, list | tuple) and any(isinstance(v, torch.Tensor) for v in values):
        rows = [as_table(row, what, error) for row in values]
        if len({row.shape for row in rows}) > 1:
            raise error(f"{what} has rows of unequal shapes.")
        return torch.stack(rows)
    labels = getattr(values, "columns", getattr(values, "index", None))
    if hasattr(labels, "__len__") and list(labels) != list(range(len(labels))):  # type: ignore[arg-type]
        raise error(
            f"{what} has labels, which would be ignored. Put the numbers in the order of the "
            "states, and pass .to_numpy()."
        )
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as cause:
        raise error(f"{what} is not a rectangular array of numbers: {cause}") from None
    if array.dtype.kind not in "biuf":
        raise error(f"{what} must hold real numbers only.")
    shareable = array.flags.writeable and min(array.strides, default=0) >= 0
    if not shareable or array.dtype not in (np.float32, np.float64):
        array = np.array(array, dtype=np.float64, order="C")
    return torch.from_numpy(array)


def first_bad_entry(
    table: torch.Tensor, log: bool, ceiling: float = np.inf
) -> tuple[int, ...] | None:
    """The index of the first entry that is NaN, not under `ceiling` or (unless `log`) negative."""
    if table.numel() == 0:
        return None
    table = table.detach()
    floor = -np.inf if log else 0.0
    try:
        # Torch would wake its threads, which then spin for milliseconds in the kernels' way.
        values: Any = table.numpy()
    except (TypeError, RuntimeError):
        values = table
    low, high = values.min(), values.max()
    if low.item() >= floor and high.item() < ceiling:
        return None
    bad = ~((table >= floor) & (table < ceiling))
    flat_index = int(bad.flatten().byte().argmax())
    return tuple(int(i) for i in np.unravel_index(flat_index, table.shape))


def entry_rule(log: bool) -> str:
    return "Logs must be finite or -inf." if log else "Entries must be finite and not negative."


def describe_table(key: Key, scope: Sequence[str]) -> str:
    if isinstance(key, str):
        return f"The table of {key}"
    return f"The table of factor {key} (over {listed(scope) or 'no variables'})"


def describe_entry(scope: Sequence[str], index: Sequence[int], states: States) -> str:
    return ", ".join(f"{name}={states[name][i]}" for name, i in zip(scope, index, strict=True))


def table_shape(factor: Factor, states: States) -> tuple[int, ...]:
    sizes = tuple([len(states[name]) for name in factor.scope])
    return sizes if factor.rule is None else factor.rule.parameter_shape(sizes)


def describe_place(factor: Factor, index: Sequence[int], states: States) -> str:
    """An entry of a factor's table or, without the last index, a row."""
    if factor.rule is None:
        return describe_entry(factor.scope[: len(index)], index, states)
    causes = [f"{name}={state}" for name in factor.scope[:-1] for state in states[name]]
    cause = [*causes, "the leak"][index[0]]
    return ", ".join([cause, *[describe_entry(factor.scope[-1:], [i], states) for i in index[1:]]])


def check_factor(key: Key, factor: Factor, states: States) -> None:
    """Raise a `ModelError` that names the shape, entry or row at fault, if there is one."""
    shape = tuple(factor.source.shape)[factor.row is not None :]
    if shape != (expected := table_shape(factor, states)):
        layout = f"one axis for each of {listed(factor.scope)}, in that order"
        if factor.rule is not None:
            noisy = "a row for each state of each parent, then one for the leak"
            layout = noisy if factor.rule.noisy else "OR, AND and parity have no parameters"
        raise ModelError(
            f"{describe_table(key, factor.scope)} has shape {list(shape)}, but needs "
            f"{list(expected)}: {layout}."
        )
    if factor.conditional and prod(shape) <= _FEW_CELLS and _has_valid_rows(factor.table):
        return
    table = factor.table.detach()
    if (index := first_bad_entry(table, factor.log)) is not None:
        raise ModelError(
            f"{describe_table(key, factor.scope)} holds {table[index].item():g} at "
            f"({describe_place(factor, index, states)}). {entry_rule(factor.log)}"
        )
    if factor.conditional:
        _check_rows(key, factor, states)


def _has_valid_rows(table: torch.Tensor) -> bool:
    rows = [table.tolist()]
    for _ in range(table.ndim - 1):
        rows = [row for block in rows for row in block]
    return all(abs(sum(row) - 1) <= ROW_TOLERANCE and min(row) >= 0 for row in rows)


def _check_rows(key: Key, factor: Factor, states: States) -> None:
    sums = factor.table.detach().to("cpu", torch.float64).numpy().sum(-1)
    valid = (sums > 0) & (sums < np.inf) if factor.normalize else abs(sums - 1) <= ROW_TOLERANCE
    if valid.all():
        return
    index = tuple(np.argwhere(~valid)[0])
    parents = describe_place(factor, index, states)
    advice = "A row of weights needs a positive, finite sum."
    if not factor.normalize:
        advice = f"It must sum to 1 over the states of {key}, which are the last axis"
        advice += "." if factor.rule else "; normalize=True takes rows as weights."
    table, place = describe_table(key, factor.scope), f" for ({parents})" if parents else ""
    raise ModelError(f"{table} sums to {sums[index]:g}{place}. {advice}")
