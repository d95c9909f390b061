"""Evidence, engines and their results."""

from torchbp.inference import forking  # noqa: F401  It registers its hooks.
from torchbp.inference.assignment import Assignment
from torchbp.inference.calibration import Calibration
from torchbp.inference.clique_tree import CliqueTreeBP
from torchbp.inference.elimination import VariableElimination
from torchbp.inference.evidence import Indices
from torchbp.inference.loopy import LoopyBP
from torchbp.inference.polytree import PolytreeBP
from torchbp.inference.results import Explanation, Posterior
from torchbp.inference.table_vector import TableVector

__all__ = [
    "Assignment",
    "Calibration",
    "CliqueTreeBP",
    "Explanation",
    "Indices",
    "LoopyBP",
    "PolytreeBP",
    "Posterior",
    "TableVector",
    "VariableElimination",
]
