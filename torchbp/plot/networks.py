"""A network, with a bar chart of the posterior in each node."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torchbp as tb
from torchbp.plot.canvas import Canvas
from torchbp.plot.charts import chart_of
from torchbp.plot.layers import Edge
from torchbp.plot.layout import arranged, check_size
from torchbp.plot.picture import MUTED, Picture

_FACTOR_SIZE = (8.0, 8.0)
_LAYER_GAP = 24.0


def network(
    model: tb.BayesianNetwork | tb.MarkovNetwork,
    evidence: Mapping[str, Any] | None = None,
    *,
    posterior: tb.Posterior | None = None,
    variables: Iterable[str] | None = None,
) -> Picture:
    """The model given `evidence`, the labels of one case. Observed variables are marked.

    `posterior` is any engine's answer for that case; by default `CliqueTreeBP` gives it.
    `variables` limits the picture to some, with the edges among them.
    """
    if not isinstance(model, tb.BayesianNetwork | tb.MarkovNetwork):
        raise tb.ModelError(f"plot.network draws a network, not a {type(model).__name__}.")
    if evidence is not None and not isinstance(evidence, Mapping):
        raise tb.EvidenceError(
            'A picture takes evidence as a dict, such as {"rain": "yes"}. '
            "An engine's answer goes in posterior=."
        )
    if not isinstance(posterior, tb.Posterior | None):
        raise tb.EvidenceError(f"posterior= takes what marginals returns, not {posterior!r}.")
    if variables is None:
        variables = model.variables if posterior is None else posterior
    asked = [variables] if isinstance(variables, str) else variables
    names = list(dict.fromkeys(model.variables[model.position(name)] for name in asked))
    check_size(len(names))
    if posterior is None:
        posterior = tb.CliqueTreeBP(model).marginals(evidence, names)
    if posterior.flat.ndim != 1:
        raise tb.EvidenceError(f"A picture shows one case, not a batch of {len(posterior.flat):,}.")

    given = {model.position(name) for name, label in (evidence or {}).items() if label is not None}
    charts = [
        chart_of(name, model.states[name], posterior[name].tolist(), model.position(name) in given)
        for name in names
    ]
    directed = isinstance(model, tb.BayesianNetwork)
    edges, factors = _edges(model, names, directed)
    sizes = [chart.size for chart in charts] + [_FACTOR_SIZE] * factors
    layout = arranged(sizes, edges, directed, _LAYER_GAP)
    canvas = Canvas(layout, arrows=directed)
    for chart, corner in zip(charts, layout.corners, strict=False):
        chart.draw(canvas, corner)
    for corner in layout.corners[len(charts) :]:
        canvas.bar(corner, _FACTOR_SIZE, MUTED)
    return canvas.picture


def _edges(
    model: tb.BayesianNetwork | tb.MarkovNetwork, names: Sequence[str], directed: bool
) -> tuple[list[Edge], int]:
    """The edges, and how many nodes after the variables stand for factors of three or more."""
    node_of = {name: node for node, name in enumerate(names)}
    scopes = [factor.scope for factor in model.factors.values()]
    if directed:
        arcs = [(parent, scope[-1]) for scope in scopes for parent in scope[:-1]]
        return [(node_of[a], node_of[b]) for a, b in arcs if a in node_of and b in node_of], 0
    shown = {tuple(sorted(node_of[name] for name in scope if name in node_of)) for scope in scopes}
    edges = sorted((nodes[0], nodes[1]) for nodes in shown if len(nodes) == 2)
    large = sorted(nodes for nodes in shown if len(nodes) > 2)
    edges += [(node, factor) for factor, nodes in enumerate(large, len(names)) for node in nodes]
    return edges, len(large)
