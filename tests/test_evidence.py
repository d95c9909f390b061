"""Every form of evidence, and every way in which it can be wrong."""

import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from oracles import assert_close, enumerate_posterior, holmes, random_bayesian, random_indices

import torchbp as tb

LABELS = {"holmes": ["wet", None, "dry", "wet"], "watson": [None, "wet", "dry", "wet"]}
INDICES = torch.tensor([[-1, -1, 1, -1], [-1, -1, -1, 1], [-1, -1, 0, 0], [-1, -1, 1, 1]])
FORMS = {
    "dict of lists": lambda: LABELS,
    "dict of arrays": lambda: {name: np.array(cells, object) for name, cells in LABELS.items()},
    "list of dicts": lambda: pd.DataFrame(LABELS).to_dict("records"),
    "pandas": lambda: pd.DataFrame(LABELS),
    "categoricals": lambda: pd.DataFrame(LABELS).astype("category"),
    "polars": lambda: pytest.importorskip("polars").DataFrame(LABELS),
    "arrow": lambda: pa.table(LABELS),
    "tensor": lambda: INDICES,
    "dict of tensors": lambda: {"watson": INDICES[:, 3], "holmes": INDICES[:, 2].char()},
    "tensor and list": lambda: {"holmes": INDICES[:, 2], "watson": LABELS["watson"], "rain": None},
    "wrapped": lambda: tb.Indices({"holmes": INDICES[:, 2], "watson": [-1, 1, 0, 1], "rain": -1}),
}


@pytest.fixture
def engine(backend):
    return tb.CliqueTreeBP(holmes(), backend=backend)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_batch_gives_the_same_answer(engine, form):
    logs, total = enumerate_posterior(holmes(), INDICES)
    posterior = engine.marginals(FORMS[form]())
    assert_close(posterior.flat, logs.exp(), 1e-6)
    assert_close(posterior.log_evidence, total, 1e-6)


@pytest.mark.parametrize("index_type", [torch.int8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("layout", ["rows", "columns", "strided"])
def test_index_tensors_of_any_type_and_layout(backend, index_type, layout):
    random = np.random.default_rng(0)
    net = random_bayesian(random, 21, most_states=2, most_parents=2)
    indices = random_indices(random, net, 131)
    given = indices.to(index_type)
    if layout == "columns":
        given = given.T.contiguous().T
    elif layout == "strided":
        given = given.repeat_interleave(2, 1)[:, ::2]
    engine = tb.CliqueTreeBP(net, backend=backend)
    reference = tb.CliqueTreeBP(net, backend="numba")
    one_by_one = torch.stack([reference.marginals(row).flat for row in indices])
    assert_close(engine.marginals(given).flat, one_by_one, 1e-6)
    assert torch.equal(given, indices.to(index_type))


@pytest.mark.parametrize(
    "evidence", [{"holmes": "wet"}, {"holmes": " WET "}, INDICES[0], {"holmes": torch.tensor(1)}]
)
def test_one_case_has_no_batch_axis(engine, evidence):
    posterior = engine.marginals(evidence)
    assert_close(posterior["rain"], [0.264706, 0.735294], 1e-6)
    assert_close(engine.log_evidence(evidence), math.log(0.272), 1e-6)
    assert posterior.possible.shape == ()


def test_inputs_without_a_batch_axis_broadcast(engine):
    mixed = engine.marginals({"holmes": "wet", "watson": [None, "wet"]})
    assert_close(mixed["rain"][:, 1], [0.735294, 0.932836], 1e-6)
    soft = engine.marginals({"holmes": "wet"}, likelihoods={"watson": [[1, 1], [0, 5]]})
    assert_close(soft.flat, mixed.flat, 1e-6)
    assert_close(soft.log_evidence.exp(), [0.272, 5 * 0.2144], 1e-6)


def test_one_likelihood_tensor_spans_all_states_whatever_is_asked(engine):
    weights = torch.tensor([[1.0, 1, 1, 1, 0, 1, 1, 1], [1, 1, 1, 1, 0, 1, 0, 1]])
    for keywords in ({"likelihoods": weights}, {"log_likelihoods": weights.log()}):
        posterior = engine.marginals(variables=["rain"], **keywords)
        assert_close(posterior.flat[:, 1], [0.735294, 0.932836], 1e-6)


def test_integers_are_labels_unless_they_are_in_a_tensor():
    engine = tb.CliqueTreeBP(tb.MarkovNetwork({"die": [1, 2, 3], "coin": 2}))
    assert engine.marginals({"die": 1})["die"].tolist() == [1, 0, 0]
    assert engine.marginals({"die": np.array([1.0])})["die"].tolist() == [[1, 0, 0]]
    assert engine.marginals(tb.Indices({"die": torch.tensor(1)}))["die"].tolist() == [0, 1, 0]
    assert engine.marginals({"coin": torch.tensor([1])})["coin"].tolist() == [[0, 1]]
    with pytest.raises(tb.EvidenceError, match=r"die could hold labels or indices.*Indices"):
        engine.marginals({"die": torch.tensor([1])})


@pytest.mark.parametrize("empty", [[], {"rain": []}, INDICES[:0], pd.DataFrame(LABELS).iloc[:0]])
def test_an_empty_batch_gives_empty_results(engine, empty):
    posterior = engine.marginals(empty)
    assert posterior.flat.shape == (0, 8)
    assert posterior["rain"].shape == (0, 2)
    assert posterior.possible.shape == engine.log_prob(empty).shape == (0,)
    assert posterior.to_frame().shape == (0, 9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"evidence": {"holms": "wet"}}, '"holms" is not a variable.*Did you mean "holmes"'),
        ({"evidence": {"holmes": "damp"}}, '"damp" is not a state of holmes.*dry and wet'),
        ({"evidence": {"holmes": ["wet", "damp"]}}, 'Case 1: "damp"'),
        ({"evidence": {"holmes": 1}}, "1 is not a state of holmes"),
        ({"evidence": {"holmes": ["wet"], "rain": ["no", "no"]}}, "holmes"),
        ({"evidence": torch.tensor([[0, 0, 0, 0], [0, 2, 0, 0]])}, "Case 1: .* 2 .* sprinkler"),
        ({"evidence": torch.tensor([-1, -1, -1, -2]), "variables": ["rain"]}, "-2 .* watson"),
        ({"evidence": torch.tensor([[2**32, 0, 0, 0]] * 3)}, "4294967296 .* rain"),
        ({"evidence": torch.full((3, 4), 255, dtype=torch.uint8)}, "255 .* rain"),
        ({"evidence": {"rain": torch.tensor([0, 7])}}, "Case 1: .* 7 .* rain"),
        ({"evidence": INDICES[:, :3]}, r"shape \[4, 3\], but needs \[cases, 4\]"),
        ({"evidence": INDICES.float()}, "state indices are integers"),
        ({"evidence": INDICES.numpy()}, "integer torch tensor"),
        ({"variables": ["rian"]}, 'Did you mean "rain"'),
        ({"variables": ["rain", "rain"]}, "names rain twice"),
        ({"likelihoods": {"rain": [[1, 1], [1, -1]]}}, r"Case 1: .* -1 at \(rain=yes\)"),
        ({"likelihoods": {"rain": [math.nan, 1]}}, r"nan at \(rain=no\)"),
        ({"log_likelihoods": {"rain": [math.inf, 1]}}, "inf at"),
        ({"likelihoods": {"rain": [1, 1, 1]}}, r"shape \[3\], but needs \[2\] or \[cases, 2\]"),
        ({"likelihoods": torch.ones(3, 7)}, r"\[cases, 8\]"),
        ({"evidence": INDICES, "likelihoods": torch.ones(3, 8)}, "4 for the evidence and 3 for"),
        ({"likelihoods": {"rain": pd.Series({"yes": 0.9, "no": 0.1})}}, "labels, which would be"),
        ({"evidence": tb.Indices({"rain": [1, None]})}, "-1 for unobserved"),
        ({"tables": {"rian": [1, 1]}}, 'no table "rian"'),
        ({"tables": {"watson": [[1, 1], [1, -2]]}}, r"-2 at \(rain=yes, watson=wet\)"),
    ],
)
def test_a_faulty_query_names_the_place_and_the_cause(engine, arguments, message):
    with pytest.raises(tb.EvidenceError, match=message):
        engine.marginals(**arguments)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_a_posterior_becomes_a_frame(library):
    pytest.importorskip(library)
    posterior = tb.CliqueTreeBP(holmes()).marginals(LABELS, ["sprinkler", "rain"])
    table = pa.table(posterior.to_frame(library))
    names = ["sprinkler=no", "sprinkler=yes", "rain=no", "rain=yes", "log_evidence"]
    assert table.column_names == names
    assert table["rain=yes"].to_pylist() == posterior["rain"][:, 1].tolist()
    assert table["log_evidence"].to_pylist() == posterior.log_evidence.tolist()


def test_a_misspelt_keyword_is_named():
    with pytest.raises(TypeError, match=r'no keyword "tabels"\. Did you mean "tables"'):
        tb.CliqueTreeBP(holmes()).marginals(tabels={})


def test_an_unsigned_index_of_255_is_a_state():
    net, prior = tb.BayesianNetwork(), torch.arange(1, 257) / (128 * 257)
    net.add("byte", 256, prior)
    found = tb.CliqueTreeBP(net).log_evidence(torch.full((300, 1), 255, dtype=torch.uint8))
    assert_close(found.exp(), [2 / 257] * 300, 1e-6)
