"""One block of a CSV file as Arrow columns, and the line of whatever is wrong in it."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.csv

from torchbp.errors import FormatError
from torchbp.io.csv_blocks import Block, unpadded
from torchbp.io.csv_layout import Layout, Row


class BlockParser:
    def __init__(self, block: Block, layout: Layout, name: str) -> None:
        self._block, self._layout, self._name = block, layout, name

    def parse(self, schema: pa.Schema) -> pa.RecordBatch:
        layout = self._layout
        text = unpadded(self._block.text, layout.delimiter)
        if not text:
            return pa.RecordBatch.from_pylist([], schema)
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(text),
                pyarrow.csv.ReadOptions(
                    column_names=schema.names, block_size=len(text) + 1, use_threads=False
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=layout.delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=layout.skips_blank_lines,
                    invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
                ),
                pyarrow.csv.ConvertOptions(column_types=schema),
            )
        except pa.ArrowInvalid as cause:
            raise self._diagnosis(cause) from None
        return pa.record_batch([column.combine_chunks() for column in table.columns], schema)

    def row(self, case: int) -> Row | None:
        return self._find(lambda number, _: number == case)

    def place(self, case: int) -> str:
        return self._place(self.row(case))

    def check_empty(self, column: int, cells: pa.DictionaryArray) -> None:
        if any(cell.strip() for cell in cells.dictionary.to_pylist()):
            row = self._find(lambda _, row: bool(row.cells[column].strip()))
            raise FormatError(f"{self._place(row)}Column {column + 1} has a value but no name.")

    def _diagnosis(self, cause: Exception) -> FormatError:
        width = len(self._layout.header.cells)
        if row := self._find(lambda _, row: max(len(row.cells), 1) != width):
            problem = f"The header has {width} cells, and this row has {len(row.cells)}."
        else:
            problem = f"The file cannot be read as CSV: {cause}"
        return FormatError(self._place(row) + problem)

    def _find(self, is_wanted: Callable[[int, Row], bool]) -> Row | None:
        rows = enumerate(filter(self._layout.is_case, self._layout.rows(self._block)))
        return next((row for case, row in rows if is_wanted(case, row)), None)

    def _place(self, row: Row | None) -> str:
        return f"{self._name}, line {row.first_line}: " if row else f"{self._name}: "
