"""What CSV and Parquet share: matching columns to variables, and text to states."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation

import pyarrow as pa

from torchbp.errors import EvidenceError, FormatError, listed, quoted, suggestion
from torchbp.io.cases import Cases, Extras
from torchbp.models import Model
from torchbp.models.columns import LabelColumns
from torchbp.models.labels import fold, names_a_state, state_index

_MISSING = {"", "na", "n/a", "#n/a", "nan", "?", "*"}
_PANDAS_ROW_LABELS = re.compile(r"__index_level_\d+__")


def name_matcher(names: Iterable[str]) -> Callable[[str], str | None]:
    """Finds a name by its spelling, or else by a unique inexact match."""
    exact = {name: name for name in names}
    folded: dict[str, str | None] = {}
    for name in exact:
        folded[fold(name)] = None if fold(name) in folded else name
    return lambda cell: exact.get(cell) or exact.get(cell.strip()) or folded.get(fold(cell))


def is_text(kind: pa.DataType) -> bool:
    """Whether a column of this type holds strings, in any of Arrow's layouts."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def without_row_labels(header: Iterable[str], extras: Extras) -> list[str]:
    """With no name for a column in which pandas has stored its index, unless it is asked for."""
    return [
        "" if _PANDAS_ROW_LABELS.fullmatch(name) and name not in extras.names else name
        for name in header
    ]


class CaseTable:
    """The role of each column of a table. `place` leads the message of an error in `header`."""

    def __init__(self, header: Sequence[str], model: Model, extras: Extras, place: str) -> None:
        self._model = model
        self.extras = _columns(header, extras.names, place)
        for name in extras.names:
            if name not in self.extras:
                hint = suggestion(name, header) or f" Its columns are {listed(header)}."
                raise EvidenceError(f"{place}There is no column {quoted(name)}.{hint}")
        self.kept = {name: self.extras[name] for name in extras.keep}
        ignored = {self.extras[name] for name in extras.ignore}
        variables = _columns(header, model.variables, place)
        self.variables = {name: at for name, at in variables.items() if at not in ignored}
        self.unnamed = sorted({*range(len(header))} - {*variables.values(), *self.extras.values()})
        for column in self.unnamed:
            if name := header[column].strip():
                hint = suggestion(name, model.variables)
                raise EvidenceError(
                    f"{place}The column {quoted(name)} is not a variable of the model.{hint} "
                    "If it is no evidence, name it with --keep, or with ignore= in Python."
                )

    def cases(
        self, rows: pa.RecordBatch, place: Callable[[int], str], progress: float | None
    ) -> Cases:
        """The cases of `rows`. `place` words where one of them is, to lead an error message."""
        columns = {
            name: _respelled(rows.column(column), name, self._model.states[name])
            for name, column in self.variables.items()
        }
        evidence = pa.record_batch(columns) if columns else rows.select([])
        labels = LabelColumns(evidence, self._model, place=place)
        kept = {name: rows.column(column) for name, column in self.kept.items()}
        return Cases(rows.num_rows, labels.variables, labels.indices, kept, progress)


def _columns(header: Sequence[str], names: Iterable[str], place: str) -> dict[str, int]:
    columns: dict[str, int] = {}
    for column, name in enumerate(map(name_matcher(names), header)):
        if name and columns.setdefault(name, column) != column:
            raise FormatError(f"{place}Two columns are named {name}.")
    return columns


def _respelled(cells: pa.Array, name: str, states: Sequence[str]) -> pa.Array:
    """`cells` with a null for each mark of a missing value, and "1" for "1.0"."""

    def respell(cell: str | None) -> str | None:
        if cell is None or (cell.strip() and names_a_state(states, cell)):
            return cell
        if fold(cell) in _MISSING:
            return None
        with suppress(InvalidOperation, EvidenceError):
            if "_" not in cell and (number := Decimal(cell)).is_finite():
                return states[state_index(name, states, number)]
        return cell

    if not is_text(cells.type):
        return cells
    cells = cells.dictionary_encode()
    labels = pa.array(map(respell, cells.dictionary.to_pylist()), pa.string())
    return pa.DictionaryArray.from_arrays(cells.indices, labels, safe=False)
