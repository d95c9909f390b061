"""Reducing rows of any library's column to a few labels and one code for each row."""

import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from torchbp.models.distinct import Cells, Numbering, number_all, number_few

# A longer list of categories is not matched whole: the codes in use are found first.
_FEW_CATEGORIES = 127
_NARROW_FLOATS = {pa.float16().id: np.float16, pa.float32().id: np.float32}
_OFFSET_TYPES = {
    **dict.fromkeys([pa.string().id, pa.binary().id], np.int32),
    **dict.fromkeys([pa.large_string().id, pa.large_binary().id], np.int64),
}
_VIEW_BYTES = 16


class Encoded(NamedTuple):
    """Row `i` holds `labels[codes[i]]`, or a null if its code is -1. Labels may go unused."""

    labels: Sequence[object]
    codes: np.ndarray


# Encodes the rows from `start` to `stop`, in consecutive pieces.
Encoder = Callable[[int, int], list[Encoded]]


def encoder_of(column: Any) -> Encoder:
    """An encoder for a sequence, an array or a series. It converts only the rows asked for."""
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    if pandas and isinstance(column, pandas.Series | pandas.Index):
        return _pandas_encoder(column.array, pandas)
    if pandas and isinstance(column, pandas.api.extensions.ExtensionArray):
        return _pandas_encoder(column, pandas)
    if polars and isinstance(column, polars.Series):
        return _polars_encoder(column, polars)
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return _arrow_encoder(column)
    if isinstance(column, np.ndarray):
        return lambda start, stop: [_encode_numpy(column[start:stop])]
    # A deque takes no slices.
    objects = list(column) if isinstance(column, deque) else column
    return lambda start, stop: [_encode_objects(objects[start:stop])]


def encode_together(columns: Sequence[Any], rows: int) -> Iterator[tuple[list[int], Encoded]]:
    """Columns that are stored alike, by number, and their cells end to end. Others are left out."""
    pandas = sys.modules.get("pandas")
    alike: dict[Any, list[int]] = {}
    parts: dict[Any, list[Any]] = {}
    for number, column in enumerate(columns):
        if pandas and isinstance(column, pandas.Series):
            column = column.array
        if pandas and isinstance(column, pandas.arrays.ArrowExtensionArray):
            column = column.__arrow_array__()
        if isinstance(column, pa.ChunkedArray) and column.type.id in _OFFSET_TYPES:
            kind, pieces = column.type.id, column.chunks
        elif type(column) is list or (type(column) is np.ndarray and column.dtype == object):
            kind, pieces = object, [column]
        else:
            continue
        alike.setdefault(kind, []).append(number)
        parts.setdefault(kind, []).extend(pieces)
    for kind, numbers in alike.items():
        if kind is object:
            cells = np.fromiter(chain.from_iterable(parts[kind]), object, rows * len(numbers))
            yield numbers, _encode_objects(cells)
        else:
            yield numbers, _encode_arrow(pa.concat_arrays(parts[kind]))


def number_by_column(codes: np.ndarray) -> Numbering:
    """Number the distinct pairs of a column and a code, in `codes` of `[columns, rows]`."""
    return number_all(_numpy_cells(((np.arange(len(codes))[:, None] << 32) + codes).ravel()))


def is_categorical(column: Any) -> bool:
    """Whether the column is stored as codes already, so that encoding it is little work."""
    kind = column.type if isinstance(column, pa.Array | pa.ChunkedArray) else None
    kind = getattr(column, "dtype", kind)
    return type(kind).__name__ in ("Categorical", "CategoricalDtype", "DictionaryType", "Enum")


def _encode_objects(objects: Any) -> Encoded:
    """Encode a sequence of Python objects, by identity where few differ and else by value."""
    if not isinstance(objects, np.ndarray):
        objects = np.fromiter(objects, object, len(objects))
    if numbering := number_few(_numpy_cells(objects)):
        return Encoded(list(objects[numbering.first_rows]), numbering.codes)
    with suppress(pa.ArrowException, UnicodeError):
        return _encode_arrow(pa.array(objects, pa.large_string(), from_pandas=True))
    with suppress(TypeError):
        # Equal labels can name different states: True and 1, or the decimals 1.0 and 1.00.
        kinds = list(map(type, objects))
        keys = zip(map(repr, objects) if Decimal in kinds else kinds, objects, strict=True)
        code_of: dict[tuple[object, object], int] = defaultdict(count().__next__)
        codes = np.fromiter(map(code_of.__getitem__, keys), np.int32, len(objects))
        return Encoded([label for _, label in code_of], codes)
    return Encoded(list(objects), np.arange(len(objects), dtype=np.int32))


def _encode_numpy(array: np.ndarray) -> Encoded:
    if array.dtype.hasobject:
        plain = array.dtype == object and not isinstance(array, np.ma.MaskedArray)
        return _encode_objects(array if plain else array.tolist())
    codes, first_rows = number_all(_numpy_cells(array))
    return Encoded([array[row] for row in first_rows.tolist()], codes)


def _numpy_cells(array: np.ndarray) -> Cells:
    masked = isinstance(array, np.ma.MaskedArray)
    valid = (~np.ma.getmaskarray(array)).view(np.uint8) if masked else None
    values = np.ascontiguousarray(array)
    # Dates have no buffer of their own, and objects allow no view.
    buffer = values.data if values.dtype == object else values.view(np.uint8).data
    return Cells(buffer, len(array), array.itemsize, valid=valid)


def _pandas_encoder(array: Any, pandas: Any) -> Encoder:
    kinds = pandas.arrays
    if isinstance(array, kinds.ArrowExtensionArray):
        return _arrow_encoder(array.__arrow_array__())
    if isinstance(array, pandas.Categorical):
        codes, categories = array.codes, array.categories
        if len(categories) <= _FEW_CATEGORIES:
            labels = list(np.asarray(categories.array))
            return lambda start, stop: [Encoded(labels, codes[start:stop])]
        return lambda start, stop: [_encode_categories(codes[start:stop], categories)]
    if isinstance(array, kinds.NumpyExtensionArray):
        return encoder_of(np.asarray(array))
    if isinstance(array, kinds.IntegerArray | kinds.FloatingArray | kinds.BooleanArray):
        # Each public route to the values branches on every null, at several times the cost.
        return encoder_of(np.ma.MaskedArray(array._data, array._mask))
    return lambda start, stop: [_encode_numpy(np.asarray(array[start:stop]))]


def _encode_categories(category_codes: np.ndarray, categories: Any) -> Encoded:
    cells = _numpy_cells(category_codes)._replace(valid=(category_codes >= 0).view(np.uint8))
    codes, first_rows = number_all(cells)
    return Encoded(list(np.asarray(categories[category_codes[first_rows]])), codes)


def _polars_encoder(series: Any, polars: Any) -> Encoder:
    kind, newest = series.dtype, polars.CompatLevel.newest()

    def encode(start: int, stop: int) -> list[Encoded]:
        rows = series.slice(start, stop - start)
        if isinstance(kind, polars.Categorical):
            # Exporting the categories would have Polars renumber every row.
            codes, first_rows = number_all(_fixed_cells(rows.to_physical().to_arrow()))
            return [Encoded([rows[row] for row in first_rows.tolist()], codes)]
        return [_encode_arrow(rows.to_arrow(compat_level=newest))]

    if isinstance(kind, polars.Object) or kind.base_type().__name__.endswith("Int128"):
        return lambda start, stop: [_encode_objects(series[start:stop].to_list())]
    return encode


def _arrow_encoder(column: Any) -> Encoder:
    if isinstance(column, pa.ChunkedArray) and column.num_chunks != 1:
        return lambda start, stop: [
            _encode_arrow(chunk) for chunk in column.slice(start, stop - start).chunks if len(chunk)
        ]
    array = column.chunk(0) if isinstance(column, pa.ChunkedArray) else column
    return lambda start, stop: [_encode_arrow(array.slice(start, stop - start))]


def _encode_arrow(array: Any) -> Encoded:
    if isinstance(array, pa.DictionaryArray) and len(array.dictionary) <= _FEW_CATEGORIES:
        return _encode_dictionary(array)
    if isinstance(array, pa.NullArray):
        return Encoded([], np.full(len(array), -1, np.int8))
    if (cells := _arrow_cells(array)) is None:
        return _encode_objects(array.to_pylist())
    if isinstance(array, pa.StringViewArray):
        # The view of a long string holds its address, so equal strings can have many views.
        if (numbering := number_few(cells)) is None:
            return _encode_arrow(array.cast(pa.large_string()))
    else:
        numbering = number_all(cells)
    return Encoded(_arrow_labels(array, numbering.first_rows.tolist()), numbering.codes)


def _encode_dictionary(array: Any) -> Encoded:
    validity, data = array.buffers()[:2]
    width = array.type.index_type.byte_width
    codes = np.frombuffer(data, f"i{width}", len(array), array.offset * width).astype(np.int8)
    if validity is not None:
        codes |= _bits(validity, array).view(np.int8) - 1
    return Encoded(_arrow_labels(array.dictionary, range(len(array.dictionary))), codes)


def _arrow_cells(array: Any) -> Cells | None:
    """The cells of an array, or None if its type is nested or unknown."""
    if offset_type := _OFFSET_TYPES.get(array.type.id):
        _, offsets, data = array.buffers()
        offsets = np.frombuffer(offsets, offset_type, array.offset + len(array) + 1)
        return Cells(data, len(array), offsets=offsets[array.offset :], valid=_valid(array))
    if isinstance(array, pa.BooleanArray):
        return Cells(_bits(array.buffers()[1], array).data, len(array), 1, valid=_valid(array))
    fixed = (pa.NumericArray, pa.DictionaryArray, pa.FixedSizeBinaryArray, pa.StringViewArray)
    return _fixed_cells(array) if isinstance(array, fixed) else None


def _fixed_cells(array: Any) -> Cells:
    width = _VIEW_BYTES if isinstance(array, pa.StringViewArray) else array.type.byte_width
    data = array.buffers()[1].slice(array.offset * width)
    return Cells(data, len(array), width, valid=_valid(array))


def _valid(array: Any) -> np.ndarray | None:
    bitmap = array.buffers()[0]
    return None if bitmap is None else _bits(bitmap, array)


def _bits(bitmap: Any, array: Any) -> np.ndarray:
    """One byte for each of the array's rows, from one of its bitmaps."""
    skipped_bytes, skipped_bits = divmod(array.offset, 8)
    packed = np.frombuffer(bitmap, np.uint8, offset=skipped_bytes)
    return np.unpackbits(packed, count=skipped_bits + len(array), bitorder="little")[skipped_bits:]


def _arrow_labels(array: Any, rows: Sequence[int]) -> list[object]:
    labels = [array[row].as_py() for row in rows]
    kind = array.type.value_type if isinstance(array, pa.DictionaryArray) else array.type
    # Widened to a Python float, 0.1 in float32 would print as 0.10000000149011612.
    if narrow := _NARROW_FLOATS.get(kind.id):
        return [None if label is None else narrow(label) for label in labels]
    return labels
