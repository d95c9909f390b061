"""Tables of results, written a batch at a time as CSV, TSV or Parquet."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torchbp.errors import FormatError, quoted
from torchbp.models.categorical import label_columns
from torchbp.models.factor import States
from torchbp.models.model import first_repeated

_DELIMITERS = {"csv": ",", "tsv": "\t"}
_FORMULA = r"^(\s*[-+=@]|[\t\r])"
_NUMBER = r"^ *[-+]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)? *$"


def posterior_rows(kept: Mapping[str, pa.Array], posterior: Any) -> pa.RecordBatch:
    """The kept columns, a column for each state of a `Posterior`, and its log evidence."""
    possible = by_case(posterior.possible)
    flat = posterior.flat.reshape(len(possible), posterior.flat.shape[-1])
    results = [*flat.T.contiguous().numpy(force=True), by_case(posterior.log_evidence)]
    return _rows(kept, [*posterior.columns, "log_evidence"], _numbers(results, possible))


def assignment_rows(kept: Mapping[str, pa.Array], states: States, best: Any) -> pa.RecordBatch:
    """The kept columns, the label of each variable of an `Assignment`, and its log weight."""
    possible = by_case(best.possible)
    indices = best.indices.reshape(len(possible), len(states)).numpy(force=True)
    columns = label_columns(states.values(), indices) + _numbers([by_case(best.log_prob)], possible)
    return _rows(kept, [*states, "log_prob"], columns)


def label_rows(kept: Mapping[str, pa.Array], states: States, indices: np.ndarray) -> pa.RecordBatch:
    """The kept columns, and the labels of `indices`, `[cases, variables]`."""
    return _rows(kept, list(states), label_columns(states.values(), indices))


def by_case(values: Any) -> np.ndarray:
    """`[cases]` on the host. The result of a single case has no such axis, and gains one."""
    return values.reshape(-1).numpy(force=True)


def _rows(
    kept: Mapping[str, pa.Array], names: Sequence[str], results: Sequence[pa.Array]
) -> pa.RecordBatch:
    if (repeated := first_repeated((*kept, *names))) is not None:
        raise FormatError(f"The output would have two columns named {quoted(repeated)}.")
    return pa.record_batch([*kept.values(), *results], names=[*kept, *names])


def _numbers(columns: Iterable[np.ndarray], possible: np.ndarray) -> list[pa.Array]:
    """Each is `[cases]`, and null unless `possible`."""
    validity = None if possible.all() else pa.py_buffer(np.packbits(possible, bitorder="little"))

    def as_arrow(numbers: np.ndarray) -> pa.Array:
        buffers = [validity, pa.py_buffer(np.ascontiguousarray(numbers))]
        return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), buffers)

    return list(map(as_arrow, columns))


def write_results(batches: Iterator[pa.RecordBatch], stream: Any, kind: str) -> None:
    """Write one or more batches of one schema to a binary stream, as "csv", "tsv" or "parquet"."""
    if kind != "parquet":
        batches = map(_for_spreadsheets, batches)
    first = next(batches)
    # Each batch is written while the next is computed.
    with _writer(stream, first.schema, kind) as writer, ThreadPoolExecutor(1) as thread:
        written = thread.submit(writer.write_batch, first)
        for batch in batches:
            written.result()
            written = thread.submit(writer.write_batch, batch)
        written.result()


def _writer(stream: Any, schema: pa.Schema, kind: str) -> Any:
    if kind != "parquet":
        options = pyarrow.csv.WriteOptions(delimiter=_DELIMITERS[kind])
        return pyarrow.csv.CSVWriter(stream, schema, write_options=options)
    from pyarrow.parquet import ParquetWriter

    # Probabilities seldom repeat, and a dictionary of them costs more than the rest of the writing.
    labels = [field.name for field in schema if not pa.types.is_floating(field.type)]
    return ParquetWriter(stream, schema, use_dictionary=labels, write_statistics=labels)


def _for_spreadsheets(batch: pa.RecordBatch) -> pa.RecordBatch:
    columns = list(map(_printable, batch.columns, batch.schema.names))
    return pa.record_batch(columns, names=_inert(pa.array(batch.schema.names)).to_pylist())


def _printable(column: pa.Array, name: str) -> pa.Array:
    if pa.types.is_primitive(column.type):
        return column
    try:
        return _inert(column.cast(pa.string()))
    except pa.ArrowException:
        raise FormatError(
            f"The column {quoted(name)} holds {column.type}, which is not text. Write Parquet."
        ) from None


def _inert(text: pa.Array) -> pa.Array:
    """`text`, with an apostrophe before each cell that a spreadsheet would run as a formula."""
    is_formula = pc.and_not(
        pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER)
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
