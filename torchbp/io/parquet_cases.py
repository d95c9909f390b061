"""Cases in a Parquet file: a column of labels for each variable."""

import shutil
from collections.abc import Iterator
from functools import partial
from io import BufferedIOBase, BufferedReader
from tempfile import TemporaryFile
from typing import IO

import pyarrow as pa

from torchbp.errors import FormatError
from torchbp.io.case_table import CaseTable, is_text, without_row_labels
from torchbp.io.cases import Cases, Extras
from torchbp.models import Model

_BLOCK_CELLS = 2_000_000
_BUFFER_BYTES = 1 << 16


def read_parquet(
    stream: BufferedIOBase, name: str, model: Model, extras: Extras
) -> Iterator[Cases]:
    """The cases of the stream, a block at a time. There is at least one block."""
    if isinstance(stream, BufferedReader) and stream.seekable():
        yield from _read(stream, name, model, extras)
        return
    # Parquet's index is at its end, so a pipe or gzipped data goes to the disk first.
    with TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        yield from _read(copy, name, model, extras)


def _read(file: IO[bytes], name: str, model: Model, extras: Extras) -> Iterator[Cases]:
    from pyarrow.parquet import ParquetFile

    try:
        index = ParquetFile(file)
        schema, total = index.schema_arrow, index.metadata.num_rows
        header = without_row_labels(schema.names, extras)
        table = CaseTable(header, model, extras, f"{name}: ")
        fields = [schema.field(i) for i in {*table.variables.values()} - {*table.kept.values()}]
        reader = ParquetFile(
            file,
            metadata=index.metadata,
            read_dictionary=[field.name for field in fields if is_text(field.type)],
            # Otherwise a whole row group is read at once, and one may hold the whole file.
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
        )
        done = 0
        for rows in reader.iter_batches(1 + _BLOCK_CELLS // (1 + len(header)), use_threads=False):
            place = partial(_place, name, done)
            done += rows.num_rows
            yield table.cases(rows, place, done / max(done, total))
        if not done:
            yield table.cases(pa.RecordBatch.from_pylist([], schema), partial(_place, name, 0), 1)
    except (pa.ArrowException, OSError, UnicodeError) as cause:
        raise FormatError(f"{name}: The file cannot be read as Parquet: {cause}") from None


def _place(name: str, rows_above: int, case: int) -> str:
    return f"{name}, row {rows_above + case + 1}: "
