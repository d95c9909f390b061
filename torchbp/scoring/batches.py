"""A batch in any of the formats that data engines hand out, as Arrow."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from torchbp.errors import EvidenceError, quoted
from torchbp.models.columns import is_frame, named_columns


def as_arrow(batch: Any, dropped: Collection[str]) -> pa.Table:
    """`batch` is a data frame or a dict of columns. NaN in NumPy and pandas becomes null."""
    if not is_frame(batch) and not isinstance(batch, Mapping):
        raise EvidenceError(
            f"A batch is a data frame or a dict of columns, not a {type(batch).__name__}."
        )
    if isinstance(batch, Mapping):
        _refuse_numpy_from_ray(batch)
        named = list(batch.items())
    else:
        rows, named = named_columns(batch)
        if rows and not named:
            named = [("", pa.nulls(rows))]
    columns = [_column(str(name), cells, str(name) in dropped) for name, cells in named]
    try:
        return pa.table(columns, [str(name) for name, _ in named])
    except pa.ArrowInvalid as cause:
        raise EvidenceError(f"The columns of the batch differ in length: {cause}") from None


def _refuse_numpy_from_ray(batch: Mapping[Any, Any]) -> None:
    """Ray makes its arrays with Arrow's `ChunkedArray.to_numpy`, which puts a label in the place of
    each null of a dictionary column. Nothing in the array shows that it did."""
    on_ray = (ray := sys.modules.get("ray")) is not None and ray.is_initialized()
    if on_ray and any(isinstance(cells, np.ndarray) for cells in batch.values()):
        raise EvidenceError(
            'Give map_batches batch_format="pyarrow" or "pandas". Ray\'s NumPy batches, which are '
            "its default, turn the nulls of a categorical column into observed labels."
        )


def _column(name: str, cells: Any, dropped: bool) -> pa.Array | pa.ChunkedArray:
    if isinstance(cells, str | bytes) or not hasattr(cells, "__len__"):
        raise EvidenceError(
            f"A batch has a column of cells for {quoted(name)}, not the single value "
            f"{quoted(cells)}. On Ray Data, use map_batches and not map."
        )
    if dropped:  # It holds its place, so that the rows are counted when no other column is left.
        return pa.nulls(len(cells))
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells.cast(cells.type.value_type) if _cannot_be_joined(cells) else cells
    try:
        if hasattr(cells, "to_arrow"):
            return cells.to_arrow()
        if isinstance(cells, np.ndarray) and cells.ndim > 1:
            return pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(cells))
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError) as cause:
        raise EvidenceError(f"The column {quoted(name)} has no one Arrow type: {cause}") from None


def _cannot_be_joined(cells: pa.Array | pa.ChunkedArray) -> bool:
    """Arrow does not join chunks that have a null among their categories."""
    categorical = isinstance(cells, pa.ChunkedArray) and pa.types.is_dictionary(cells.type)
    return categorical and any(chunk.dictionary.null_count for chunk in cells.chunks)
