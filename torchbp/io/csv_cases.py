"""Cases in a CSV file: a header of variable names, and then a row of labels for each case."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import BufferedIOBase
from itertools import chain, filterfalse

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchbp.errors import warn
from torchbp.io.case_table import CaseTable, name_matcher
from torchbp.io.cases import Cases, Extras
from torchbp.io.csv_blocks import Block, row_blocks, utf8_chunks
from torchbp.io.csv_layout import Row, find_layout
from torchbp.io.csv_parser import BlockParser
from torchbp.models import Model

# Arrow then keeps each distinct label once, so that matching labels costs nothing per cell.
_LABELS = pa.dictionary(pa.int32(), pa.string())


def read_csv(stream: BufferedIOBase, name: str, model: Model, extras: Extras) -> Iterator[Cases]:
    """The cases of the stream, which is read once. There is at least one block."""
    chunks = utf8_chunks(stream, name)
    head = next(chunks, b"").removeprefix("\N{BYTE ORDER MARK}".encode())
    variable_of, kept_of = name_matcher(model.variables), name_matcher(extras.names)
    layout = find_layout(head, name, lambda cell: variable_of(cell) or kept_of(cell))
    header = layout.header
    table = CaseTable(header.cells, model, extras, f"{name}, line {header.first_line}: ")
    as_text = set(table.extras.values())
    kinds = [pa.string() if column in as_text else _LABELS for column in range(len(header.cells))]
    schema = pa.schema([(str(column), kind) for column, kind in enumerate(kinds)])

    body = chain([b"".join(head.splitlines(keepends=True)[header.last_line :])], chunks)
    blocks = row_blocks(body, layout.delimiter, header.last_line + 1, name)
    blank, bare = _Sighting(), _Sighting()
    for block in chain([next(blocks, Block(1, b"", 0))], blocks):
        parser = BlockParser(block, layout, name)
        rows = parser.parse(schema)
        # pandas and R write row labels in a first column that has no name.
        for column in filter(None, table.unnamed):
            parser.check_empty(column, rows.column(column))
        if layout.skips_blank_lines and len(found := _bare_rows(rows)):
            bare.add(len(found), None if bare.count else parser.row(found[0]))
        if block.lines > rows.num_rows:
            for row in filterfalse(layout.is_case, layout.rows(block)):
                blank.add(1, row)
        yield table.cases(rows, parser.place, _share_read(stream))
    if remarks := " ".join(_remarks(header, table, blank, bare)):
        warn(f"{name}: {remarks}")


@dataclass(slots=True)
class _Sighting:
    """How many rows of one kind a file has, and the first of them."""

    count: int = 0
    first: Row | None = None

    def add(self, count: int, first: Row | None) -> None:
        self.count += count
        self.first = self.first or first

    def __str__(self) -> str:
        return f"{self.count:,}" + (f", from line {self.first.first_line}" if self.first else "")


def _remarks(header: Row, table: CaseTable, blank: _Sighting, bare: _Sighting) -> Iterator[str]:
    """What was skipped or assumed, which the file's author may not have meant."""
    if header.first_line > 1:
        yield f"The header is line {header.first_line}, and all above it is skipped."
    if 0 in table.unnamed:
        yield "The first column has no name, and is skipped as row labels."
    if blank.count:
        yield f"Blank lines, which are skipped: {blank}."
    if bare.count:
        yield f"Rows of delimiters only, each a case with nothing observed: {bare}."
        yield "Delete any that a spreadsheet left behind."


def _bare_rows(rows: pa.RecordBatch) -> np.ndarray:
    """The positions of the rows in which every cell is blank."""
    found = np.arange(rows.num_rows)
    for cells in rows.columns:
        if len(found):
            text = pc.utf8_trim_whitespace(cells.take(found).cast(pa.string()))
            found = found[pc.binary_length(text).to_numpy() == 0]
    return found


def _share_read(stream: BufferedIOBase) -> float | None:
    # The descriptor's position is in the file as stored, compressed or not.
    with suppress(OSError, ZeroDivisionError):
        return os.lseek(stream.fileno(), 0, os.SEEK_CUR) / os.fstat(stream.fileno()).st_size
    return None
