"""One pairwise contraction of `[entries, cases...]` tensors, whose later axes broadcast."""

import math
from collections.abc import Sequence
from itertools import groupby

import torch

from torchbp.plan.steps import Axis

# A matrix product repays its copies once the terms outnumber every operand's entries this much.
_REUSE_FOR_MATMUL = 4
# On a card, up to this many terms in all the cases, two launches beat a product's copies. That also
# keeps cuBLAS out of CUDA graphs, which would share its workspace and free it under one another.
MOST_TERMS_WITHOUT_CUBLAS = 2**22


class Contraction:
    """Neighbouring axes that play the same part are merged, since torch caps their number."""

    def __init__(self, axes: Sequence[Axis], maximises: bool = False) -> None:
        self._reduce = torch.amax if maximises else torch.sum
        merged = [
            (math.prod([axis[0] for axis in run]), *roles)
            for roles, run in groupby(axes, key=lambda axis: axis[1:])
        ]
        self._shapes = [[axis[0] if axis[role] else 1 for axis in merged] for role in (1, 2, 3)]
        self.summed = [index for index, axis in enumerate(merged) if not axis[1]]
        self.terms = math.prod([axis[0] for axis in merged])
        self.entries, *operand_entries = map(math.prod, self._shapes)
        reused = self.terms >= _REUSE_FOR_MATMUL * max(self.entries, *operand_entries)
        self.by_matmul = reused and not maximises
        # Entries held at once beside the operands: copies to multiply or the product, and results.
        self.temporaries = 3 * self.entries
        self.temporaries += sum(operand_entries) if self.by_matmul else self.terms

    def aligned(self, left: torch.Tensor, right: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Both operands as `[merged axes..., cases]`, so that they broadcast."""
        _, left_shape, right_shape = self._shapes
        return left.reshape(*left_shape, *left.shape[1:]), right.reshape(
            *right_shape, *right.shape[1:]
        )

    def summing(self, terms: torch.Tensor) -> torch.Tensor:
        cases = terms.shape[len(self._shapes[0]) :]
        return (self._reduce(terms, self.summed) if self.summed else terms).reshape(
            self.entries, *cases
        )

    def __call__(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        left, right = self.aligned(left, right)
        if not self.by_matmul or (
            left.is_cuda and _terms(left, right) <= MOST_TERMS_WITHOUT_CUBLAS
        ):
            return self.summing(left * right)
        dtype, labels = left.dtype, list(range(left.ndim))
        if _matmul_drops_bits(left):
            left, right = left.double(), right.double()
        kept = [label for label in labels if label not in self.summed]
        result = torch.einsum(left, labels, right, labels, kept)
        cases = result.shape[len(self._shapes[0]) - len(self.summed) :]
        return result.reshape(self.entries, *cases).to(dtype)


def _terms(left: torch.Tensor, right: torch.Tensor) -> int:
    return math.prod([max(lengths) for lengths in zip(left.shape, right.shape, strict=True)])


def _matmul_drops_bits(operand: torch.Tensor) -> bool:
    """Whether the program has let float32 products be rounded to TF32 or bfloat16."""
    library = torch.backends.cuda if operand.is_cuda else torch.backends.mkldnn
    return library.matmul.fp32_precision not in ("ieee", "none")
