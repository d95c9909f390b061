import io
import itertools
import math
import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.image import imread
from matplotlib.patches import FancyBboxPatch, Polygon, Rectangle

import torchbp as tb
from torchbp.cli import main
from torchbp.plot.layout import arranged

HOSTILE = "$\\frac{$ <b>&"


@pytest.fixture
def net():
    net = tb.BayesianNetwork()
    net.add("rain", ["no", "yes"], [0.8, 0.2])
    net.add("wet", ["dry", HOSTILE], [[0.9, 0.1], [0, 1]], ["rain"])
    return net


def svg_texts(svg):
    return [text.text for text in ElementTree.fromstring(svg).findall(".//{*}text")]


def drawn(picture, kind):
    return [patch for patch in picture.axes[0].patches if type(patch) is kind]


def test_a_network_shows_its_posterior_and_marks_the_evidence(net):
    picture = tb.plot.network(net, {"wet": HOSTILE, "rain": math.nan})
    assert svg_texts(picture.render("svg")) == [
        *["rain", "no", "29%", "yes", "71%"],
        *["wet", "dry", "0%", HOSTILE, "100%"],
    ]
    lengths = [bar.get_width() for bar in drawn(picture, Rectangle)]
    assert [bar / lengths[0] for bar in lengths[1::2]] == pytest.approx([2 / 7, 5 / 7, 0, 1])
    rain, wet = drawn(picture, FancyBboxPatch)
    assert wet.get_linewidth() > rain.get_linewidth()
    (arrow,) = drawn(picture, Polygon)
    assert arrow.get_xy()[0, 1] == wet.get_y() > rain.get_y()


def test_a_markov_network_has_no_arrows_and_folds_many_states():
    field = tb.MarkovNetwork({"a": 2, "b": 2, "c\0": 20})
    field.add_factor(["a", "b", "c\0"], torch.arange(20.0).expand(2, 2, 20))
    picture = tb.plot.network(field)
    assert not drawn(picture, Polygon)
    assert svg_texts(picture.render("svg"))[-4:] == ["19", "10%", "13 others", f"{78 / 190:.0%}"]


def test_what_cannot_be_drawn_is_refused(net):
    with pytest.raises(tb.EvidenceError, match="one case"):
        tb.plot.network(net, {"rain": ["no", "yes"]})
    with pytest.raises(tb.EvidenceError, match="log=True"):
        tb.plot.network(net, posterior=tb.CliqueTreeBP(net).marginals(log=True))
    with pytest.raises(tb.EvidenceError, match="LoopyBP"):
        tb.plot.convergence(tb.CliqueTreeBP(net).marginals())
    with pytest.raises(tb.EvidenceError, match="result of fit"):
        tb.plot.learning([-9.0, -5.0])
    with pytest.raises(tb.EvidenceError, match="what marginals returns"):
        tb.plot.network(net, posterior=tb.CliqueTreeBP(net).mpe())
    with pytest.raises(tb.ModelError, match="a network, not a CliqueTreeBP"):
        tb.plot.network(tb.CliqueTreeBP(net))
    with pytest.raises(tb.ModelError, match="a ClusterGraph, not a BayesianNetwork"):
        tb.plot.cluster_graph(net)
    with pytest.raises(tb.ModelError, match="2,001 nodes"):
        tb.plot.network(tb.MarkovNetwork({f"v{i}": 2 for i in range(2001)}))


@settings(max_examples=30)
@given(
    st.sets(st.sampled_from(list(itertools.combinations(range(9), 2))), max_size=14), st.booleans()
)
def test_boxes_do_not_overlap_and_edges_go_round_them(edges, directed):
    sizes = [(20.0 + 7 * node, 10.0 + 5 * (node % 3)) for node in range(9)]
    layout = arranged(sizes, sorted(edges), directed, 20)
    boxes = [(x, y, x + w, y + h) for (x, y), (w, h) in zip(layout.corners, sizes, strict=True)]
    for a, b in itertools.combinations(boxes, 2):
        assert a[2] < b[0] or b[2] < a[0] or a[3] < b[1] or b[3] < a[1]
    for edge, route in zip(sorted(edges), layout.routes, strict=True):
        touched = [
            node
            for x, y in route
            for node, (left, top, right, bottom) in enumerate(boxes)
            if left <= x <= right and top <= y <= bottom
        ]
        assert set(touched) == set(edge)
        assert not directed or touched[0] == edge[0]


@pytest.mark.parametrize("directed", [True, False])
def test_a_tree_is_drawn_without_crossings(directed):
    label = [node * 7 % 31 for node in range(31)]
    edges = [(label[(node - 1) // 2], label[node]) for node in range(1, 31)]
    routes = arranged([(30, 10)] * 31, edges, directed, 20).routes
    steps = [step for route in routes for step in itertools.pairwise(route)]
    for (a, b), (c, d) in itertools.combinations(steps, 2):
        assert (a[1], b[1]) != (c[1], d[1]) or (a[0] - c[0]) * (b[0] - d[0]) >= 0


def test_a_cluster_graph_shows_clusters_and_sepsets():
    graph = tb.ClusterGraph([("a", "b"), ("b", "$c$")], {(0, 1): ("b",)})
    assert svg_texts(tb.plot.cluster_graph(graph).render("svg")) == ["a, b", "b, $c$", "b"]


def test_convergence_counts_the_possible_cases():
    run = SimpleNamespace(
        iterations=torch.tensor([2, 4, 2, 5, 1]),
        converged=torch.tensor([True, True, True, False, True]),
        possible=torch.tensor([True, True, True, True, False]),
    )
    picture = tb.plot.convergence({HOSTILE: run})
    assert picture.axes[0].lines[0].get_ydata().tolist() == [0, 0, 0.5, 0.5, 0.75, 0.75]
    assert HOSTILE in svg_texts(picture.render("svg"))


def test_learning_curve():
    picture = tb.plot.learning(SimpleNamespace(log_likelihoods=torch.tensor([-9.0, -5.0, -4.5])))
    assert picture.axes[0].lines[0].get_xydata().tolist() == [[0, -9], [1, -5], [2, -4.5]]
    assert imread(io.BytesIO(picture._repr_png_())).shape[:2] == (340, 550)


def test_the_command(net, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    tb.save(net, "net.bif")
    assert (
        main(["plot", "net.bif", "--evidence", "wet=dry", "--targets", "rain", "-o", "a.SVG"]) == 0
    )
    assert svg_texts((tmp_path / "a.SVG").read_bytes()) == ["rain", "no", "100%", "yes", "0%"]
    assert main(["plot", "net.bif", "--graph", "bethe", "-o", "b.svg"]) == 0
    assert {"rain", "wet", "rain, wet"} == set(svg_texts((tmp_path / "b.svg").read_bytes()))
    assert main(["plot", "net.bif", "-o", "c.gif"]) == 1
    assert ".png or .svg" in capfd.readouterr().err


def test_without_matplotlib_the_error_names_the_extra():
    program = (
        "import sys; sys.modules['matplotlib'] = None; from torchbp.cli import main;"
        "sys.exit(main(['plot', 'net.bif', '-o', 'net.png']))"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (run.returncode, run.stderr.count("\n")) == (1, 1)
    assert 'install ".[plot]"' in run.stderr
