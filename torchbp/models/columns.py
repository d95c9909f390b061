"""A batch of labels, in columns or in rows, as state indices."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from torchbp.errors import EvidenceError
from torchbp.models.labels import UNOBSERVED, state_index
from torchbp.models.model import Model, first_repeated

if TYPE_CHECKING:
    from torchbp.models.encoding import Encoder

# Below this many rows, or on categoricals, threads spend longer passing the GIL than they save.
_ROWS_FOR_THREADS = 20_000
# Up to this many, starting on a column takes longer than its cells do, so columns are joined.
_ROWS_TO_JOIN = 512


def is_frame(data: object) -> bool:
    """Whether `data` is a data frame or a table, of any library."""
    return not isinstance(data, dict | list | tuple) and hasattr(type(data), "columns")


def is_column(value: Any) -> bool:
    """Whether `value` holds a label for each case, and is neither one label nor a tensor."""
    if type(value) is list:
        return True
    if isinstance(value, str | bytes | Mapping | torch.Tensor | np.generic):
        return False
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) or (hasattr(value, "to_numpy") and hasattr(value, "__len__"))


class _Column(NamedTuple):
    name: str
    states: tuple[str, ...]
    encode: "Encoder"


class _Fault(NamedTuple):
    """A label that matches no single state."""

    case: int
    column: _Column
    label: object


class LabelColumns:
    """The labels of a batch, converted to state indices one range of cases at a time.

    `data` is a data frame, a list of dicts, or a mapping from variable to column, in which a lone
    label stands for every case. `place` words where a case is, to lead an error message.
    """

    def __init__(
        self,
        data: Any,
        model: Model,
        *,
        place: Callable[[int], str] = lambda case: f"Case {case}: ",
    ) -> None:
        cases, named = named_columns(data)
        self.cases: int = cases
        self.variables: tuple[int, ...] = tuple(model.position(name) for name, _ in named)
        names = tuple(model.variables[position] for position in self.variables)
        if (repeated := first_repeated(names)) is not None:
            raise EvidenceError(f"The evidence has more than one column for {repeated}.")
        self._names, self._states = names, list(map(model.states.__getitem__, names))
        self._data = [column for _, column in named]
        self._dtype = np.min_scalar_type(-max(map(len, self._states), default=1))
        self._place = place
        self._columns: dict[int, _Column] = {}

    def indices(self, start: int, stop: int) -> np.ndarray:
        """`[stop - start, columns]`, column-major, in the smallest signed type that fits.

        -1 is unobserved. A bad label raises an error that names the first case to have one.
        """
        if not 0 <= start <= stop <= self.cases:
            raise IndexError(f"Cases {start} to {stop} are not within a batch of {self.cases}.")
        out = np.empty((len(self._data), stop - start), self._dtype)
        left: Sequence[int] = range(len(out))
        if 0 < stop - start == self.cases <= _ROWS_TO_JOIN:
            left = self._fill_together(out)
        if fault := self._fill(out, left, start, stop):
            # Categories are matched in their own order, so an earlier case may be at fault too.
            while earlier := self._fill(out, left, start, fault.case):
                fault = earlier
            name, states, _ = fault.column
            state_index(name, states, fault.label, self._place(fault.case))
        return out.T

    def _fill_together(self, out: np.ndarray) -> list[int]:
        """Returns the columns that are left, among them any with a bad label."""
        from torchbp.models.encoding import encode_together, number_by_column

        left = set(range(len(out)))
        for numbers, (labels, codes) in encode_together(self._data, self.cases):
            pairs, firsts = number_by_column(codes.reshape(len(numbers), self.cases))
            owners = np.take(numbers, firsts // self.cases).tolist()
            table = [
                _match(self._states[owner], labels[code]) if code >= 0 else UNOBSERVED
                for owner, code in zip(owners, codes[firsts].tolist(), strict=True)
            ]
            if None not in table:
                out[numbers] = np.array(table, out.dtype).take(pairs).reshape(len(numbers), -1)
                left.difference_update(numbers)
        return sorted(left)

    def _fill(
        self, out: np.ndarray, numbers: Sequence[int], start: int, stop: int
    ) -> _Fault | None:
        # Imported here because Arrow and Numba are slow to load, and one case needs neither.
        from torchbp.jit import threads
        from torchbp.models.encoding import encoder_of, is_categorical

        if start == stop:
            return None
        for n in set(numbers) - self._columns.keys():
            self._columns[n] = _Column(self._names[n], self._states[n], encoder_of(self._data[n]))
        # Threads draw from one iterator, so a slow column holds up no others.
        pending = iter([(self._columns[number], out[number]) for number in numbers])

        def work() -> list[_Fault | None]:
            return [self._fill_column(column, row, start, stop) for column, row in pending]

        workers = 1
        if stop - start >= _ROWS_FOR_THREADS:
            workers = min(torch.get_num_threads(), sum(not is_categorical(c) for c in self._data))
        tasks = [threads().submit(work) for _ in range(workers - 1)]
        faults = chain(work(), *(task.result() for task in tasks))
        return min(filter(None, faults), key=lambda f: (f.case, f.column.name), default=None)

    def _fill_column(
        self, column: _Column, out: np.ndarray, start: int, stop: int
    ) -> _Fault | None:
        from torchbp.models.distinct import translate

        done = 0
        for labels, codes in column.encode(start, stop):
            table = [_match(column.states, label) for label in labels]
            while None in table:
                code = table.index(None)
                if (rows := np.flatnonzero(codes == code)).size:
                    return _Fault(start + done + int(rows[0]), column, labels[code])
                table[code] = UNOBSERVED
            translate(codes, np.array(table, out.dtype), out[done : done + len(codes)])
            done += len(codes)
        return None


def _match(states: tuple[str, ...], label: object) -> int | None:
    try:
        return state_index("", states, label)
    except EvidenceError:
        return None


@dataclass(frozen=True, slots=True)
class _Field:
    """One key of a list of dicts, sliced like a column."""

    rows: Sequence[Mapping[object, object]]
    key: object

    def __getitem__(self, cases: slice) -> list[object]:
        key = self.key
        return [row.get(key) for row in self.rows[cases]]


def named_columns(data: Any) -> tuple[int, list[tuple[object, Any]]]:
    """The number of cases, and each column beside its name."""
    if is_frame(data):
        return _frame_columns(data)
    if isinstance(data, Mapping):
        return _mapping_columns(data)
    if isinstance(data, list | tuple):
        return _row_columns(data)
    raise EvidenceError(
        "A batch of labels is a data frame, a dict of columns or a list of dicts, "
        f"not {type(data).__name__}."
    )


def _frame_columns(frame: Any) -> tuple[int, list[tuple[object, Any]]]:
    # Narwhals takes no record batch, and on a small pandas frame it costs more than the labels do.
    if hasattr(type(frame), "column_names"):
        return len(frame), list(zip(frame.column_names, frame.columns, strict=True))
    if (pandas := sys.modules.get("pandas")) and isinstance(frame, pandas.DataFrame):
        return len(frame), list(zip(frame.columns.tolist(), _pandas_arrays(frame), strict=True))
    import narwhals

    table = narwhals.from_native(frame, pass_through=True)
    if not isinstance(table, narwhals.DataFrame):
        raise EvidenceError(
            f"The evidence is a {type(frame).__name__}, which is lazy or of an unknown kind. "
            "Collect it into a pandas, Polars or Arrow table first."
        )
    if table.implementation.is_polars():
        return len(table), [(series.name, series) for series in table.to_native().get_columns()]
    return _frame_columns(table.to_arrow())


def _pandas_arrays(frame: Any) -> Iterable[Any]:
    # The public route builds a series for each column, which doubles the cost of a small frame.
    if hasattr(type(frame), "_iter_column_arrays"):
        return frame._iter_column_arrays()
    return (series.array for _, series in frame.items())


def _mapping_columns(data: Mapping[object, Any]) -> tuple[int, list[tuple[object, Any]]]:
    lengths = {name: _length(name, value) for name, value in data.items() if is_column(value)}
    first, cases = next(iter(lengths.items()), (None, 1))
    for name, length in lengths.items():
        if length != cases:
            raise EvidenceError(
                f"The columns of the evidence differ in length: {first} has {cases:,} cases "
                f"and {name} has {length:,}."
            )
    return cases, [
        (name, value if name in lengths else _repeated(value, cases))
        for name, value in data.items()
    ]


def _length(name: object, column: Any) -> int:
    if len(shape := getattr(column, "shape", ())) > 1:
        raise EvidenceError(
            f"The labels of {name} have shape {list(shape)}, but need one axis: a label for each "
            "case. Soft evidence goes in likelihoods=."
        )
    return len(column)


def _repeated(label: object, cases: int) -> np.ndarray:
    return np.broadcast_to(np.fromiter([label], object), cases)


def _row_columns(rows: Sequence[Any]) -> tuple[int, list[tuple[object, Any]]]:
    if not all(issubclass(kind, Mapping) for kind in set(map(type, rows))):
        case = next(case for case, row in enumerate(rows) if not isinstance(row, Mapping))
        raise EvidenceError(
            f"Case {case}: a list of cases holds dicts from variable to label, "
            f"not {type(rows[case]).__name__}."
        )
    keys = dict.fromkeys(chain.from_iterable(rows))
    if len(rows) <= _ROWS_TO_JOIN:
        return len(rows), [(key, [row.get(key) for row in rows]) for key in keys]
    return len(rows), [(key, _Field(rows, key)) for key in keys]
