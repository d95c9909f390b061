import subprocess
import sys
from collections import deque
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from torchbp import EvidenceError, MarkovNetwork
from torchbp.models.columns import LabelColumns, is_column, is_frame

CASES = 1500
# Lengths on both sides of one and two machine words, and pairs that differ only in the middle.
TEXTS = ["", "a", "é", "1234567", "12345678", "123456789", "x" * 16, "x" * 17, "x" * 18]
TEXTS += [f"{'h' * 8}{middle}{'t' * 8}" for middle in ("a", "b", "m" * 20 + "a", "m" * 20 + "b")]
MANY_TEXTS = [f"a label that is numbered {number}" for number in range(600)]


def polars():
    return pytest.importorskip("polars")


def polars_series(labels, kind):
    return polars().Series(labels, dtype=getattr(polars(), kind))


def unshared(labels):
    return [label if label is None else label.encode().decode() for label in labels]


def chunked(labels, convert):
    return pa.chunked_array([convert(part) for part in (labels[:13], labels[13:700], labels[700:])])


def masked(labels, filler):
    values = [filler if label is None else label for label in labels]
    return np.ma.MaskedArray(values, [label is None for label in labels])


def present(labels):
    return sorted(set(labels) - {None})


TEXT_COLUMNS = {
    "list": list,
    "tuple": tuple,
    "deque": deque,
    "unshared": unshared,
    "object": lambda labels: np.array(labels, object),
    "strided": lambda labels: np.array([labels, labels], object).T.copy()[:, 1],
    "masked unicode": lambda labels: masked(labels, "?"),
    "numpy strings": lambda labels: np.array(labels, np.dtypes.StringDType(na_object=None)),
    "pandas": lambda labels: pd.Series(labels, index=range(len(labels), 0, -1)),
    "pandas python": lambda labels: pd.Series(labels, dtype="string[python]"),
    "pandas arrow": lambda labels: pd.Series(labels, dtype=pd.ArrowDtype(pa.string())),
    "pandas index": pd.Index,
    "categorical": lambda labels: pd.Categorical(labels, ["unused", *present(labels)]),
    "arrow": pa.array,
    "large": lambda labels: pa.array(labels, pa.large_string()),
    "view": lambda labels: pa.array(["?"] * 3 + labels, pa.string_view())[3:],
    "sliced": lambda labels: pa.array(["?"] * 11 + labels + ["?"])[11:-1],
    "chunked": lambda labels: chunked(labels, pa.array),
    "dictionary": lambda labels: pa.array(["?", *labels]).dictionary_encode()[1:],
    "null in dictionary": lambda labels: pa.array(labels).dictionary_encode("encode"),
    "dictionaries": lambda labels: chunked(labels, lambda part: pa.array(part).dictionary_encode()),
    "polars": lambda labels: polars_series(labels, "String"),
    "polars object": lambda labels: polars_series(labels, "Object"),
    "polars categorical": lambda labels: polars_series(labels, "Categorical"),
    "polars enum": lambda labels: polars().Series(
        labels, dtype=polars().Enum(["unused", *present(labels)])
    ),
}
NUMBER_COLUMNS = {
    "list": list,
    "floats": lambda labels: [None if label is None else float(label) for label in labels],
    "float64": lambda labels: np.array(labels, float),
    "big-endian float32": lambda labels: np.array(labels, ">f4"),
    "masked": lambda labels: masked(labels, 12345),
    "pandas": pd.Series,
    "Int16": lambda labels: pd.Series(labels, dtype="Int16"),
    "Float32": lambda labels: pd.Series(labels, dtype="Float32"),
    "sparse": lambda labels: pd.Series(labels).astype("Sparse[float]"),
    "categorical": pd.Categorical,
    "arrow": lambda labels: pa.array([9999, *labels], pa.int32())[1:],
    "arrow NaN": lambda labels: pa.array(np.array(labels, float)),
    "decimal": lambda labels: pa.array(labels, pa.decimal128(9, 2)),
    "polars": lambda labels: polars_series(labels, "Int64"),
    "polars wide": lambda labels: polars_series(labels, "Int128"),
}


def draw(values, cases=CASES):
    """Random indices into `values`, -1 among them, and the labels that they stand for."""
    generator = np.random.default_rng(len(values))
    indices = np.where(generator.random(cases) < 0.7, generator.integers(0, len(values), cases), -1)
    return indices, [None if index < 0 else values[index] for index in indices]


def convert(column, states, **options):
    columns = LabelColumns({"v": column}, MarkovNetwork({"v": states}), **options)
    return columns.indices(0, columns.cases)[:, 0].tolist()


def assert_recovers(values, make_column):
    expected, labels = draw(values)
    columns = LabelColumns({"v": make_column(labels)}, MarkovNetwork({"v": values}))
    assert columns.cases == CASES
    for start, stop in [(0, CASES), (5, 6), (9, 9), (11, 707), (CASES - 3, CASES)]:
        np.testing.assert_array_equal(columns.indices(start, stop)[:, 0], expected[start:stop])


@pytest.mark.parametrize("values", [TEXTS, MANY_TEXTS[:40], MANY_TEXTS], ids=len)
@pytest.mark.parametrize("kind", TEXT_COLUMNS)
def test_texts_give_back_the_indices_they_were_drawn_from(kind, values):
    assert_recovers(values, TEXT_COLUMNS[kind])


def test_a_small_batch_reads_each_column_by_its_own_states():
    states, expected, data = {}, [], {}
    for turn, kind in enumerate(["list", "unshared", "object", "pandas", "sliced", "large"] * 2):
        states[name := f"v{turn}"] = values = TEXTS[turn:] + TEXTS[:turn]
        indices, labels = draw(values, 40)
        data[name] = TEXT_COLUMNS[kind if turn else "categorical"](labels)
        expected.append(indices)
    found = LabelColumns(data, MarkovNetwork(states)).indices(0, 40)
    np.testing.assert_array_equal(found, np.transpose(expected))
    data["v7"][9] = data["v6"][30] = "stranger"
    with pytest.raises(EvidenceError, match='Case 9: "stranger" is not a state of v7'):
        LabelColumns(data, MarkovNetwork(states)).indices(0, 40)


@pytest.mark.parametrize("values", [[1, 0, -1], list(range(900, 300, -1))], ids=len)
@pytest.mark.parametrize("kind", NUMBER_COLUMNS)
def test_numbers_give_back_the_indices_they_were_drawn_from(kind, values):
    assert_recovers(values, NUMBER_COLUMNS[kind])


@pytest.mark.parametrize(
    "make_column",
    [
        list,
        pd.Categorical,
        lambda labels: masked(labels, True),
        lambda labels: pd.Series(labels, dtype="boolean"),
        lambda labels: pa.array([True] * 3 + labels)[3:],
        lambda labels: polars_series(labels, "Boolean"),
    ],
)
def test_booleans_match_true_and_false(make_column):
    assert_recovers([True, False], make_column)


@pytest.mark.parametrize(
    "make_column",
    [
        lambda labels: np.array(labels, np.float32),
        lambda labels: pd.Categorical(np.array(labels, np.float32)),
        lambda labels: pd.Series(labels, dtype="Float32"),
        lambda labels: pa.array(labels, pa.float32()),
        lambda labels: pa.array(labels, pa.float32()).dictionary_encode(),
        lambda labels: polars_series(labels, "Float32"),
    ],
)
def test_float32_matches_its_shortest_spelling(make_column):
    assert_recovers([0.3, 0.1], make_column)


@pytest.mark.parametrize("make_column", [list, pa.array, lambda days: np.array(days, "M8[D]")])
def test_dates_match_their_spelling(make_column):
    assert_recovers([date(2020, 1, 2), date(2020, 1, 1)], make_column)


def test_equal_decimals_keep_their_own_spellings():
    labels = [Decimal(text) for text in ["1.0", "1.00"] * 200]
    columns = LabelColumns({"x": labels}, MarkovNetwork({"x": ["1.0", "1.00"]}))
    assert columns.indices(0, 400)[:, 0].tolist() == [0, 1] * 200


@pytest.mark.parametrize("repeats", [1, 400])
def test_mixed_objects_keep_true_apart_from_one(repeats):
    def fresh():
        return [1, True, float("1"), " true", Decimal(1), np.True_, pd.NA, float("nan"), pd.NaT]

    labels = [label for _ in range(repeats) for label in fresh()]
    assert convert(labels, ["TRUE", "1"]) == [1, 0, 1, 0, 1, 0, -1, -1, -1] * repeats


@pytest.mark.parametrize(
    "column",
    [
        pa.nulls(3),
        pa.nulls(3, pa.string()),
        pa.nulls(3, pa.string_view()),
        pa.nulls(3, pa.dictionary(pa.int8(), pa.string())),
        pd.Categorical([None] * 3),
        pd.Series([pd.NaT] * 3),
        np.full(3, np.nan),
    ],
)
def test_column_of_nulls_is_unobserved(column):
    assert convert(column, 2) == [-1, -1, -1]


@pytest.fixture
def model():
    return MarkovNetwork({"a": ["no", "yes"], "b": ["2", "1", "0"], "7": ["x", "y"]})


@pytest.mark.parametrize(
    "make_batch",
    [
        dict,
        pd.DataFrame,
        lambda data: pd.DataFrame(data, index=[9, 9, 0], dtype=object),
        pa.table,
        pa.record_batch,
        lambda data: polars().DataFrame(data),
        lambda data: [{"b": 0, "a": "yes"}, {"a": None}, {"a": "no", "b": 2}],
    ],
)
def test_every_form_of_batch_gives_the_same_indices(model, make_batch):
    batch = make_batch({"b": [0, None, 2], "a": ["yes", None, "no"]})
    columns = LabelColumns(batch, model)
    indices = columns.indices(0, 3)
    assert is_frame(batch) == (not isinstance(batch, dict | list))
    assert (columns.variables, columns.cases) == ((1, 0), 3)
    assert indices.tolist() == [[2, 1], [-1, -1], [0, 0]]
    assert indices.flags.f_contiguous


def test_lone_label_stands_for_every_case(model):
    columns = LabelColumns({"a": "yes", "b": range(3), 7: None}, model)
    assert columns.indices(0, 3).tolist() == [[1, 2, -1], [1, 1, -1], [1, 0, -1]]


def test_labels_and_tensors_are_not_columns():
    values = ["ab", b"ab", 1, None, pd.NA, pd.NaT, np.str_("a"), np.array(1), torch.zeros(2)]
    assert not any(is_column(value) or is_frame(value) for value in values)


@pytest.mark.parametrize(
    ("batch", "shape"),
    [
        ([], (0, 0)),
        ([{}, {}], (2, 0)),
        ({"a": []}, (0, 1)),
        (pd.DataFrame(index=range(4)), (4, 0)),
        (pa.table({"a": pa.chunked_array([], pa.string())}), (0, 1)),
    ],
)
def test_batch_may_lack_cases_or_columns(model, batch, shape):
    columns = LabelColumns(batch, model)
    assert columns.indices(0, columns.cases).shape == shape


@pytest.mark.parametrize(("count", "dtype"), [(128, np.int8), (129, np.int16), (40_000, np.int32)])
def test_indices_take_the_smallest_type_that_fits(count, dtype):
    indices = LabelColumns({"v": [count - 1, None]}, MarkovNetwork({"v": count})).indices(0, 2)
    assert (indices.dtype, indices.tolist()) == (dtype, [[count - 1], [-1]])


def test_accents_match_however_they_are_composed():
    composed, decomposed = "n\u00e9", "ne\u0301"
    assert convert([decomposed, decomposed.upper()], ["ne", composed]) == [1, 1]
    assert convert([composed], ["ne", decomposed]) == [1]
    assert convert([decomposed], [composed.upper(), composed]) == [1]


@pytest.mark.parametrize("kind", TEXT_COLUMNS)
def test_error_names_the_first_bad_case_of_the_whole_batch(model, kind):
    labels = ["no"] * CASES
    labels[800], labels[900] = "yse", "maybe"
    columns = LabelColumns({"b": [0] * 850 + [5] * 650, "a": TEXT_COLUMNS[kind](labels)}, model)
    assert columns.indices(0, 800).tolist() == [[2, 0]] * 800
    with pytest.raises(EvidenceError, match=r'^Case 800: "yse" is not a state of a\.'):
        columns.indices(600, CASES)


def test_place_words_the_error():
    with pytest.raises(EvidenceError, match=r"^cases\.csv, line 3: 5 is not a state of v"):
        convert(np.array([0, 5]), 2, place=lambda case: f"cases.csv, line {case + 2}: ")


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"A": ["no"]}, 'Did you mean "a"'),
        ({7: ["x"], "7": ["x"]}, "more than one column for 7"),
        (pd.DataFrame([["no", "no"]], columns=["a", "a"]), "more than one column for a"),
        ({"a": ["no"], "b": [0, 1]}, "differ in length"),
        ({"b": np.zeros((2, 3))}, r"shape \[2, 3\]"),
        ({"b": [0, torch.tensor(1)]}, "Case 1: b is given a torch tensor"),
        ({"b": [[0] for _ in range(300)]}, r"Case 0: \[0\] is not a state"),
        ({"b": pa.array([None, [0]])}, r"Case 1: \[0\] is not a state"),
        ([{"a": "no"}, "yes"], "Case 1: a list of cases holds dicts"),
        (np.zeros((2, 3)), "not ndarray"),
    ],
)
def test_bad_batch_is_a_clear_error(model, batch, message):
    def convert_all():
        columns = LabelColumns(batch, model)
        columns.indices(0, columns.cases)

    with pytest.raises(EvidenceError, match=message):
        convert_all()


def test_lazy_frame_is_refused(model):
    with pytest.raises(EvidenceError, match="Collect it"):
        LabelColumns(polars().LazyFrame({"a": ["no"]}), model)


def test_threads_fill_every_column_and_report_errors(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    states = {f"v{count}": TEXTS[:count] for count in range(2, 9)}
    drawn = {name: draw(values, 30_000) for name, values in states.items()}
    data = {name: labels for name, (_, labels) in drawn.items()}
    indices = LabelColumns(pa.table(data), MarkovNetwork(states)).indices(0, 30_000)
    np.testing.assert_array_equal(indices.T, [expected for expected, _ in drawn.values()])
    data["v5"][29_999] = "?"
    with pytest.raises(EvidenceError, match=r"Case 29999: .* v5"):
        LabelColumns(data, MarkovNetwork(states)).indices(0, 30_000)


def test_importing_loads_no_data_frame_library_or_compiler():
    program = (
        "import sys, torchbp.models.columns as columns; columns.is_frame({}); "
        "print({'narwhals', 'numba', 'pandas', 'polars', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
