"""Batched belief propagation for discrete Bayesian and Markov networks, on PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchbp.errors import (
    BackendError,
    ConvergenceWarning,
    EvidenceError,
    FormatError,
    ImpossibleEvidenceError,
    IntractableError,
    ModelError,
    TorchBPError,
)

if TYPE_CHECKING:
    from torchbp import nn as nn
    from torchbp import plot as plot
    from torchbp.inference import (
        Assignment,
        Calibration,
        CliqueTreeBP,
        Explanation,
        Indices,
        LoopyBP,
        PolytreeBP,
        Posterior,
        VariableElimination,
    )
    from torchbp.io import from_pgmpy, from_pyagrum, load, load_evidence, save, to_pgmpy
    from torchbp.learning import Chunk, FitResult, fit
    from torchbp.models import BayesianNetwork, ClusterGraph, MarkovNetwork, Node
    from torchbp.scoring import BatchScorer

__all__ = [
    "Assignment",
    "BackendError",
    "BatchScorer",
    "BayesianNetwork",
    "Calibration",
    "Chunk",
    "CliqueTreeBP",
    "ClusterGraph",
    "ConvergenceWarning",
    "EvidenceError",
    "Explanation",
    "FitResult",
    "FormatError",
    "ImpossibleEvidenceError",
    "Indices",
    "IntractableError",
    "LoopyBP",
    "MarkovNetwork",
    "ModelError",
    "Node",
    "PolytreeBP",
    "Posterior",
    "TorchBPError",
    "VariableElimination",
    "fit",
    "from_pgmpy",
    "from_pyagrum",
    "load",
    "load_evidence",
    "save",
    "to_pgmpy",
]

# Names are imported on first use, so that `torchbp --help` does not wait for torch.
_NAMES_IN = {
    "inference": "Assignment Calibration CliqueTreeBP Explanation Indices LoopyBP PolytreeBP "
    "Posterior VariableElimination",
    "io": "from_pgmpy from_pyagrum load load_evidence save to_pgmpy",
    "learning": "Chunk FitResult fit",
    "models": "BayesianNetwork ClusterGraph MarkovNetwork Node",
    "scoring": "BatchScorer",
}
_PACKAGE_OF = {name: package for package, names in _NAMES_IN.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    # `import *` leaves these out: `plot` needs an extra, and `nn` would hide torch's.
    if name in ("nn", "plot"):
        return import_module(f"torchbp.{name}")
    if name not in _PACKAGE_OF:
        raise AttributeError(f"module 'torchbp' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"torchbp.{_PACKAGE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
