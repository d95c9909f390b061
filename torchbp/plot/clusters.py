"""A cluster graph, with each sepset on its edge."""

from collections.abc import Sequence
from math import isqrt

import torchbp as tb
from torchbp.plot.canvas import LINE_HEIGHT, PADDING, Canvas, text_width
from torchbp.plot.layout import Point, arranged, check_size
from torchbp.plot.picture import BLUE, INK, MUTED, PALE_BLUE, RULE, Picture, shortened

_LAYER_GAP = 12.0
_SHORT_LINE = 14


def cluster_graph(graph: tb.ClusterGraph) -> Picture:
    """Clusters in blue boxes, and between two of them their sepset in a white one."""
    if not isinstance(graph, tb.ClusterGraph):
        raise tb.ModelError(
            f"plot.cluster_graph draws a ClusterGraph, not a {type(graph).__name__}. "
            "An engine's is engine.graph, and ClusterGraph.clique_tree(model) makes one."
        )
    count = len(graph.clusters)
    check_size(count + len(graph.sepsets))
    texts = [_lines(names) for names in (*graph.clusters, *graph.sepsets.values())]
    sizes = list(map(_size, texts))
    edges = [(end, sepset) for sepset, ends in enumerate(graph.sepsets, count) for end in ends]
    layout = arranged(sizes, edges, False, _LAYER_GAP)
    canvas = Canvas(layout, arrows=False)
    for node, (left, top) in enumerate(layout.corners):
        fill, outline, ink = (PALE_BLUE, BLUE, INK) if node < count else ("white", RULE, MUTED)
        canvas.box((left, top), sizes[node], fill, outline)
        for row, line in enumerate(texts[node]):
            middle = top + PADDING / 2 + LINE_HEIGHT * (row + 0.5)
            canvas.text(left + sizes[node][0] / 2, middle, line, ha="center", color=ink)
    return canvas.picture


def _lines(scope: Sequence[str]) -> list[str]:
    """The names, wrapped into a box that is a few times wider than high."""
    names = [shortened(name) for name in scope] or ["\N{EMPTY SET}"]
    most = max(_SHORT_LINE, 3 * isqrt(sum(len(name) + 2 for name in names)))
    lines = [names[0]]
    for name in names[1:]:
        if len(lines[-1]) + len(name) + 2 <= most:
            lines[-1] += f", {name}"
        else:
            lines[-1:] = f"{lines[-1]},", name
    return lines


def _size(lines: Sequence[str]) -> Point:
    return max(map(text_width, lines)) + 2 * PADDING, LINE_HEIGHT * len(lines) + PADDING
