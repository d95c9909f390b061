"""A batch in any of the formats that data engines hand out, as Arrow."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from torchbp.errors import EvidenceError, quoted
from torchbp.models.columns import _named_columns, is_frame


def as_arrow(batch: Any, dropped: Collection[str]) -> pa.Table:
    """`batch` is a data frame or a dict of columns. NaN in NumPy and pandas becomes null."""
    if not is_frame(batch) and not isinstance(batch, Mapping):
        raise EvidenceError(
            f"A batch is a data frame or a dict of columns, not a {type(batch).__name__}."
        )
    if isinstance(batch, Mapping):
        _refuse_numpy_from_ray(batch)
    named = list(batch.items()) if isinstance(batch, Mapping) else _named_columns(batch)[1]
    names = [str(name) for name, _ in named]
    # A dropped column still holds its place, so that the rows are counted when no other is left.
    columns = [
        pa.nulls(len(cells)) if name in dropped else _column(name, cells)
        for name, (_, cells) in zip(names, named, strict=True)
    ]
    try:
        return pa.table(columns, names)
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


def _column(name: str, cells: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells
    if isinstance(cells, str | bytes) or not hasattr(cells, "__len__"):
        raise EvidenceError(
            f"A batch has a column of cells for {quoted(name)}, not the single value "
            f"{quoted(cells)}. On Ray Data, use map_batches and not map."
        )
    try:
        if hasattr(cells, "to_arrow"):
            return cells.to_arrow()
        if isinstance(cells, np.ndarray) and cells.ndim > 1:
            return pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(cells))
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, TypeError) as cause:
        raise EvidenceError(f"The column {quoted(name)} has no one Arrow type: {cause}") from None
