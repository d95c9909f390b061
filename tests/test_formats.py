"""Laws that hold in every model format."""

import gzip
import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import test_fg
import test_net
import test_xdsl
import test_xmlbif
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_files import assert_same, loader, prior

import torchbp as tb
from torchbp.io.export import full_table

ESPRESSO = Path(__file__).parents[1] / "examples" / "espresso.bif"
NAMED_FORMATS = ["bif", "xmlbif", "net", "xdsl"]
ODD_CHARACTERS = st.sampled_from("ab1_ ,;|\"'\\/*(){}<>&%#=n\t\n\ré")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    return loader(tmp_path_factory, None)


@pytest.fixture(scope="module")
def round_trip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("round-trips")

    def round_trip(model, name):
        tb.save(model, folder / name)
        assert (folder / name).read_bytes().startswith(b"\x1f\x8b") == name.endswith(".gz")
        return tb.load(folder / name)

    return round_trip


def test_files_from_other_tools_have_the_expected_priors(reference_data):
    folder = reference_data / "formats"
    expected = json.loads((folder / "expected.json").read_text())
    assert len(expected) >= 29
    for name, priors in expected.items():
        net = tb.load(folder / name)
        for variable, known in priors.items():
            found = dict(zip(net.states[variable], prior(net, variable), strict=True))
            assert found == pytest.approx(known, abs=1e-5), (name, variable)


def test_files_from_other_tools_load_and_can_be_saved(reference_data, round_trip):
    for path in (reference_data / "formats").glob("*/*"):
        if path.name == "dxpress_carpo_noisymax.bif":
            with pytest.raises(tb.FormatError, match='"function max" is not supported'):
                tb.load(path)
        elif path.suffix != ".evid" and isinstance(model := tb.load(path), tb.BayesianNetwork):
            for extension in NAMED_FORMATS:
                assert_same(round_trip(model, f"copy.{extension}"), model)


@st.composite
def networks(draw, characters=ODD_CHARACTERS):
    words = st.text(characters, max_size=5)
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    nodes = []
    for name in draw(st.lists(words.filter(bool), min_size=1, max_size=4, unique=True)):
        states = draw(st.lists(words, min_size=1, max_size=3, unique=True))
        parents = [parent for parent in draw(st.permutations(nodes)) if draw(st.booleans())]
        table = rng.dirichlet([0.1] * len(states), [len(parent.states) for parent in parents])
        table *= draw(st.sampled_from([1, 0.99]))
        nodes.append(tb.Node(name, states, table, [parent.name for parent in parents]))
    return tb.BayesianNetwork.from_nodes(draw(st.permutations(nodes)))


@pytest.mark.parametrize("extension", NAMED_FORMATS)
@given(st.data(), st.booleans())
def test_a_round_trip_keeps_everything(round_trip, extension, data, compressed):
    excluded = ["Cc", "Cn"] if extension == "xmlbif" else []
    others = st.characters(codec="utf-8", exclude_categories=excluded)
    net = data.draw(networks() | networks(ODD_CHARACTERS | others))
    name = f"net.{extension.upper()}.gz" if compressed else f"net.{extension}"
    assert_same(round_trip(net, name), net)


@given(networks(), st.booleans())
def test_a_round_trip_through_uai_keeps_all_but_names(round_trip, net, markov):
    model = net
    if markov:
        model = tb.MarkovNetwork(net.states)
        model.add_factor([], 1e-300)
        for factor in net.factors.values():
            model.add_factor(factor.scope, factor.table * 7)
    loaded = round_trip(model, "model.uai")
    assert type(loaded) is type(model)
    assert list(map(len, loaded.states.values())) == list(map(len, model.states.values()))
    for found, factor in zip(loaded.factors.values(), model.factors.values(), strict=True):
        assert tuple(model.variables[int(name)] for name in found.scope) == factor.scope
        assert found.table.equal(factor.table)


def test_logs_are_saved_as_weights_where_those_exist(round_trip):
    field = tb.MarkovNetwork({"a": 2})
    field.add_factor(["a"], log_table=[0, -np.inf])
    assert round_trip(field, "field.uai").tables[0].tolist() == [1, 0]
    for extreme in (1000, -1000):
        field.tables[0] = [0, extreme]
        with pytest.raises(tb.FormatError, match="outside the range of float64"):
            round_trip(field, "field.uai")


@pytest.mark.parametrize("extension", [*NAMED_FORMATS, "uai"])
def test_weights_are_saved_as_probabilities(round_trip, extension):
    net = tb.BayesianNetwork()
    net.add("0", 2, torch.tensor([1.0, 3.0], requires_grad=True), normalize=True)
    assert round_trip(net, f"a.{extension}").tables["0"].tolist() == [0.25, 0.75]


@pytest.mark.parametrize("extension", NAMED_FORMATS)
def test_a_refused_save_leaves_the_file_as_it_was(tmp_path, extension):
    path = tmp_path / f"old.{extension}"
    path.write_text("old")
    net = tb.BayesianNetwork()
    net.add("a", ["\ud800", "b"], [0.9, 0.1])
    with pytest.raises(tb.FormatError, match="cannot hold"):
        tb.save(net, path)
    net = tb.BayesianNetwork()
    net.add("a", 2, [0.9, 0.1])
    net.tables["a"][0] = 5
    with pytest.raises(tb.ModelError, match=r"a sums to 5\.1"):
        tb.save(net, path)
    with pytest.raises(tb.FormatError, match=f"{extension.upper()} holds a Bayesian network"):
        tb.save(tb.MarkovNetwork({"a": 2}), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("extension", ["bif", "bifxml", "net"])
def test_pyagrum_reads_what_we_save(tmp_path, extension):
    gum = pytest.importorskip("pyagrum")
    net = tb.load(ESPRESSO)
    tb.save(net, path := tmp_path / f"net.{extension}")
    theirs = gum.LazyPropagation(gum.loadBN(str(path)))
    for name in net.variables:
        assert theirs.posterior(name).tolist() == pytest.approx(prior(net, name), abs=1e-6)


@pytest.mark.parametrize("extension", ["bif", "bifxml", "net", "xdsl"])
def test_we_read_what_pyagrum_saves(tmp_path, extension):
    gum = pytest.importorskip("pyagrum")
    gum.initRandom(1)
    theirs = gum.fastBN("a[2]->d[3]<-b[3];c[4]->d")
    gum.saveBN(theirs, path := str(tmp_path / f"net.{extension}"))
    expected = gum.LazyPropagation(theirs).posterior("d").tolist()
    assert prior(tb.load(path), "d") == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("format_name", ["BIF", "XMLBIF", "NET", "XDSL"])
def test_pgmpy_reads_what_we_save(tmp_path, format_name):
    reader = getattr(pytest.importorskip("pgmpy.readwrite"), f"{format_name}Reader")
    net = tb.load(ESPRESSO)
    tb.save(net, path := tmp_path / f"net.{format_name}")
    theirs = pytest.importorskip("pgmpy.inference").VariableElimination(
        reader(str(path)).get_model()
    )
    for name in net.variables:
        found = theirs.query([name], show_progress=False).values
        assert found.tolist() == pytest.approx(prior(net, name), abs=1e-6)


SAMPLES = {
    "lawn.xml": test_xmlbif.LAWN,
    "lawn.net": test_net.LAWN,
    "lawn.xdsl": test_xdsl.LAWN,
    "noisy.xdsl": test_xdsl.with_wet_as("noisymax", test_xdsl.NOISY_OR),
    "graph.fg": test_fg.GRAPH,
}


@pytest.mark.parametrize("name", SAMPLES)
def test_every_truncation_is_refused(load, name):
    for end in range(len(SAMPLES[name].rstrip())):
        with pytest.raises(tb.FormatError, match=r", line \d+: "):
            load(SAMPLES[name][:end], name)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SAMPLES)
def test_a_mutated_file_loads_or_is_refused(load, name):
    tokens = re.findall(r"[\w.]+|.", SAMPLES[name], re.DOTALL)
    inserts = [*tokens, *"\0\\&%#é-", "", "nan", "inf", "1e999", "1e308", "-1", "9" * 30]
    rng = np.random.default_rng(0)
    for _ in range(1000):
        mutant = tokens.copy()
        for place in rng.integers(len(tokens), size=rng.integers(1, 3)):
            mutant[place] = inserts[rng.integers(len(inserts))]
        try:
            model = load("".join(mutant), name)
        except tb.FormatError:
            continue
        for key, factor in model.factors.items():
            assert full_table(model, key).shape == tuple(len(model.states[v]) for v in factor.scope)
            assert (factor.table.isfinite() & (factor.table >= 0)).all()
            assert not factor.conditional or (factor.table.sum(-1) - 1).abs().max() < 0.021


def each(template):
    return "".join(template.format(f"v{i}") for i in range(40))


HUGE_TABLES = {
    "huge.net": each("node {} {{ states = (a b); }}") + f"potential (v0 | {each('{} ')[3:]}) {{}}",
    "huge.xml": "<BIF><NETWORK>"
    + each("<VARIABLE><NAME>{}</NAME><OUTCOME>a</OUTCOME><OUTCOME>b</OUTCOME></VARIABLE>")
    + f"<DEFINITION><FOR>v0</FOR>{each('<GIVEN>{}</GIVEN>')[17:]}</DEFINITION></NETWORK></BIF>",
    "huge.xdsl": f'<smile><nodes><cpt id="x"><state id="a"/><parents>{each("{} ")}</parents>'
    + "<probabilities>1</probabilities></cpt>"
    + each('<cpt id="{}"><state id="a"/><state id="b"/></cpt>')
    + "</nodes></smile>",
}


@pytest.mark.parametrize("name", HUGE_TABLES)
def test_a_huge_table_is_refused_before_it_is_made(load, name):
    with pytest.raises(tb.FormatError, match="line 1: The tables need 1,099,511,627,776 cells"):
        load(HUGE_TABLES[name], name)


@pytest.mark.parametrize("extension", [*NAMED_FORMATS, "uai", "fg"])
@pytest.mark.parametrize("opening", ["(", "{", "<a>", "<!--", "/*", '"\\', "class a {", "node a {"])
def test_endless_nesting_is_refused(load, extension, opening):
    with pytest.raises(tb.FormatError):
        load(opening * 100_000, f"deep.{extension}")


def test_a_gzip_bomb_is_refused_in_bounded_memory(load):
    bomb = gzip.compress(bytes(1 << 22)) * 2500  # Ten thousand megabytes.
    tracemalloc.start()
    try:
        with pytest.raises(tb.FormatError, match="limit of 256 MiB"):
            load(bomb, "bomb.xdsl.gz")
        assert tracemalloc.get_traced_memory()[1] < 270 << 20
    finally:
        tracemalloc.stop()


def test_swapped_arguments_are_named():
    net = tb.BayesianNetwork()
    with pytest.raises(tb.ModelError, match=r"save\(model, path\) needs a network, not a str"):
        tb.save("net.bif", net)
    with pytest.raises(
        tb.ModelError, match=r"load_evidence\(path, model\) needs a network, not a str"
    ):
        tb.load_evidence(net, "cases.csv")
