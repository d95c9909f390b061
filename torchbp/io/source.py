"""What the readers of text formats share: limits, and errors that name a file and a line."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

import numpy as np

from torchbp.errors import FormatError, ModelError, listed, quoted
from torchbp.io.files import FilePath, decoded, reading

# A few bytes can declare or unpack to any amount of memory, so these come before any allocation.
MOST_BYTES = 256 << 20
MOST_CELLS = 50_000_000
MOST_AXES = 60
MOST_DEPTH = 100

_DECIMAL_COMMA = re.compile(r"\b0,[0-9]++(?!\.)")


@dataclass(slots=True)
class Source:
    """The text of a file. An offset is a place in `text`."""

    path: FilePath
    text: str
    cells: int = 0  # In the tables reserved so far.

    def line(self, offset: int) -> int:
        feeds, returns, pairs = (self.text.count(end, 0, offset) for end in ("\n", "\r", "\r\n"))
        return 1 + feeds + returns - pairs

    def error(self, offset: int, cause: object) -> FormatError:
        return FormatError(f"{self.path}, line {self.line(offset)}: {cause}")

    def unexpected(self, offset: int, wanted: str) -> FormatError:
        rest = self.text[offset:].lstrip()
        if not rest:
            return self.error(len(self.text.rstrip()), f"Expected {wanted}, but the file ends.")
        found = repr(rest[:30].split()[0])[1:-1]
        cause = f"Expected {wanted}, but found {quoted(found)}."
        return self.error(len(self.text) - len(rest), cause)

    def unsupported(self, offset: int, name: str, kind: str) -> FormatError:
        cause = f"{name} is a node of the kind {quoted(kind)}, which is not supported."
        return self.error(offset, f"{cause} Only discrete chance nodes are.")

    def unknown_state(
        self, offset: int, label: str, name: str, states: Collection[str]
    ) -> FormatError:
        cause = f"{quoted(label)} is not a state of {name}. Its states are {listed(states)}."
        return self.error(offset, cause)

    @contextmanager
    def blame(self, offset: int) -> Iterator[None]:
        """Report what the model refuses inside the block as a fault of the file at `offset`."""
        try:
            yield
        except ModelError as cause:
            raise self.error(offset, cause) from None

    def reserve(self, offset: int, shape: Sequence[int]) -> int:
        """The number of cells in a table of this shape, if the limits leave room for it."""
        if len(shape) > MOST_AXES:
            cause = f"A table spans {len(shape):,} variables, and the limit is {MOST_AXES}."
            raise self.error(offset, cause)
        cells = prod(shape)
        self.cells += cells
        if self.cells > MOST_CELLS:
            cause = f"The tables need {self.cells:,} cells, and the limit is {MOST_CELLS:,}."
            raise self.error(offset, cause)
        return cells

    def check_depth(self, offset: int, depth: int) -> None:
        if depth > MOST_DEPTH:
            raise self.error(offset, f"The nesting is deeper than the limit of {MOST_DEPTH}.")

    def numbers(self, offset: int, text: str, name: str, count: int) -> list[float]:
        """The `count` numbers of the variable `name`, which spaces or commas separate."""
        # A bounded split keeps the memory in proportion to the table, however long the text.
        words = text.replace(",", " ").split(maxsplit=count + 1000)
        if len(words) != count:
            found = f"{len(words):,}" if len(words) <= count + 1000 else "many more"
            advice = " Decimals need a point." if _DECIMAL_COMMA.search(text) else ""
            cause = f"Expected {count:,} numbers for {name}, but found {found}.{advice}"
            raise self.error(offset, cause)
        try:
            return list(map(float, words))
        except ValueError as error:
            raise self.error(offset, f"A number of {name} is wrong: {error!s:.80}.") from None

    def table(
        self, offset: int, text: str, name: str, shape: Sequence[int], child_slowest: bool = False
    ) -> np.ndarray:
        """`text` as `[states of each parent..., states]`. The last parent is the fastest one."""
        numbers = np.array(self.numbers(offset, text, name, prod(shape)))
        if child_slowest:
            numbers = numbers.reshape(shape[-1], -1).T.copy()
        return numbers.reshape(shape)


def read_source(path: FilePath) -> Source:
    blocks, size = [], 0
    with reading(path) as stream:
        while block := stream.read(1 << 16):
            blocks.append(block)
            if (size := size + len(block)) > MOST_BYTES:
                raise FormatError(f"{path}: The text exceeds the limit of {MOST_BYTES >> 20} MiB.")
    data = b"".join(blocks)
    del blocks
    return Source(path, str(decoded(data, path)))


def line_ends(text: str) -> str:
    """What stands in for a comment, so that the lines after it keep their numbers."""
    return re.sub(r"[^\r\n]++", "", text)
