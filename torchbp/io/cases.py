"""Cases as the readers of every format deliver them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from torchbp.errors import require_option
from torchbp.models.labels import UNOBSERVED

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True, slots=True)
class Extras:
    """The columns that the caller names, which need not be variables."""

    keep: Sequence[str] = ()  # Carried along. One that is a variable is still evidence.
    ignore: Sequence[str] = ()  # Dropped, variables or not.

    @property
    def names(self) -> list[str]:
        return [*self.keep, *self.ignore]


def column_names(columns: Iterable[str], option: str) -> list[str]:
    """A lone string is one name."""
    require_option(option, columns, isinstance(columns, Iterable), "a list of names of columns")
    return [columns] if isinstance(columns, str) else list(map(str, columns))


@dataclass(frozen=True, slots=True)
class Cases:
    """Consecutive cases of a file."""

    count: int
    variables: Sequence[int]  # The model's position of each column.
    columns: Callable[[int, int], np.ndarray]  # State indices `[stop - start, columns]`.
    kept: dict[str, "pa.Array"]  # Cells `[count]` that are carried along, by column name.
    progress: float | None = 1.0  # The share of the file read so far; unknown for a pipe.

    def indices(self, start: int, stop: int, width: int) -> np.ndarray:
        """State indices `[stop - start, width]` for all `width` variables, column-major."""
        columns = self.columns(start, stop)
        indices = np.full((stop - start, width), UNOBSERVED, np.int32, order="F")
        indices[:, list(self.variables)] = columns
        return indices
