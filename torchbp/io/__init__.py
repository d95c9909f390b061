"""Models and cases in files, one module for each format."""

from torchbp.io.evidence import load_evidence
from torchbp.io.formats import load, save
from torchbp.io.pgmpy_models import from_pgmpy, to_pgmpy
from torchbp.io.pyagrum_models import from_pyagrum

__all__ = ["from_pgmpy", "from_pyagrum", "load", "load_evidence", "save", "to_pgmpy"]
