"""Pictures of networks, cluster graphs and runs. Each is a matplotlib figure."""

# ruff: noqa: E402

from torchbp.errors import require_extra

require_extra("matplotlib", "Drawing", "plot")

from torchbp.plot.clusters import cluster_graph
from torchbp.plot.curves import convergence, learning
from torchbp.plot.networks import network
from torchbp.plot.picture import Picture, format_of

__all__ = ["Picture", "cluster_graph", "convergence", "format_of", "learning", "network"]
