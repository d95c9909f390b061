"""State indices as Arrow columns of labels."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa


def label_columns(states: Iterable[Sequence[str]], indices: np.ndarray) -> list[pa.Array]:
    """From `[cases, variables]`, with a null for -1."""
    return [
        pa.DictionaryArray.from_arrays(column, list(labels), mask=column < 0)
        for labels, column in zip(states, indices.T.astype(np.int32, order="C"), strict=True)
    ]
