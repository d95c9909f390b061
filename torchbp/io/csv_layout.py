"""How a CSV file is laid out: its delimiter and header, and the line of each case."""

import csv
from collections.abc import Callable, Iterator
from io import StringIO
from itertools import islice
from typing import NamedTuple

from torchbp.errors import FormatError
from torchbp.io.csv_blocks import BLOCK_BYTES, Block, unpadded

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 30
_SAMPLE_ROWS = 100


class Row(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class Layout(NamedTuple):
    delimiter: str
    header: Row

    @property
    def skips_blank_lines(self) -> bool:
        """In a file of one column, a blank line is a case with nothing observed."""
        return len(self.header.cells) > 1

    def is_case(self, row: Row) -> bool:
        """Every row is a case, except a blank line that does not fill the header's columns."""
        is_blank = not self.delimiter.join(row.cells).strip()
        fills_columns = len(row.cells) == len(self.header.cells)
        return fills_columns or not (is_blank and self.skips_blank_lines)

    def rows(self, block: Block) -> Iterator[Row]:
        """Arrow counts no lines, so a message that names one parses its block again."""
        return _rows(block, self.delimiter)


def find_layout(head: bytes, name: str, column_of: Callable[[str], str | None]) -> Layout:
    """Take as the header the row that names the most columns; of equals, the first widest."""

    def merit(layout: Layout) -> tuple[int, int]:
        names = {*map(column_of, layout.header.cells)} - {None}
        return len(names), len(layout.header.cells) if names else layout.header.filled

    candidates = (
        Layout(delimiter, row)
        for delimiter in _DELIMITERS
        for row in islice(_rows(Block(1, head), delimiter), _MOST_TITLE_ROWS + 1)
    )
    layout = max(candidates, key=merit, default=Layout(",", Row(0, 0, [])))
    if b"\0" in head and not merit(layout)[0]:
        raise FormatError(
            f"{name}: The text holds NUL bytes, as UTF-16 without a byte-order mark does. "
            "Save it as UTF-8."
        )
    if not layout.header.filled:
        raise FormatError(f"{name}: The file has no header. Its first line must name variables.")
    if _lacks_label_cell(layout, head):
        return layout._replace(header=layout.header._replace(cells=["", *layout.header.cells]))
    return layout


def _lacks_label_cell(layout: Layout, head: bytes) -> bool:
    """Whether each row has a label of its own that the header has no cell for, as R writes it."""
    below = (row for row in layout.rows(Block(1, head)) if row.first_line > layout.header.last_line)
    # The end of `head` may cut its last row short.
    sample = [row for row in islice(below, _SAMPLE_ROWS) if row.filled]
    rows = [row.cells for row in (sample[:-1] if len(head) >= BLOCK_BYTES else sample)]
    return (
        all(len(cells) == len(layout.header.cells) + 1 and cells[0].strip() for cells in rows)
        and len({cells[0] for cells in rows}) == len(rows)
        # A delimiter at the end of each row adds a cell too, and must not shift the columns.
        and any(cells[-1].strip() for cells in rows)
    )


def _rows(block: Block, delimiter: str) -> Iterator[Row]:
    """The rows, as far as Python's reader can follow them: it stops at a very long cell."""
    text = unpadded(block.text, delimiter).decode()
    reader = csv.reader(StringIO(text, newline=""), delimiter=delimiter)
    line = lines_above = block.first_line - 1
    try:
        for cells in reader:
            yield Row(line + 1, line := lines_above + reader.line_num, cells)
    except csv.Error:
        return
