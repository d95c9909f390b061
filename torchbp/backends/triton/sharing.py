"""The shared cells: the results of the common circuit, kept for as long as the tables stay."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchbp.backends.base import Arithmetic, Precision
from torchbp.backends.triton.admission import Common
from torchbp.backends.triton.circuit import Constants
from torchbp.backends.triton.launching import Matrices, Program, Workspace, tiling


class Shared(NamedTuple):
    cells: Tensor  # [cells, parts], in the precision's dtype
    log_scale: float  # Taken out of the tables.
    sure: bool


class Sharing:
    def __init__(self, common: Common, device: torch.device) -> None:
        self._device = device
        self._program = Program(common.circuit, device, common.exports)
        self._latest: dict[Precision, tuple[Tensor, Constants, Shared]] = {}

    def shared(
        self, tables: Tensor, precision: Precision, constants: Constants, row: Tensor | None = None
    ) -> Shared:
        """`row` is the indices that all cases have, `[1, columns]`, if the circuit reads them."""
        latest = self._latest.get(precision)
        if row is not None or not latest or latest[0] is not tables or latest[1] != constants:
            shared = self._compute(tables, precision, constants, row)
            latest = self._latest[precision] = tables, constants, shared
        if self._device.type == "cuda":
            # Another thread may replace these while this stream still reads them.
            latest[2].cells.record_stream(torch.cuda.current_stream(self._device))
        return latest[2]

    def _compute(
        self, tables: Tensor, precision: Precision, constants: Constants, row: Tensor | None
    ) -> Shared:
        """In float64, so that each cell is rounded once. It waits for the device, after which any
        stream may read the cells."""
        parts = 2 if precision.arithmetic == Arithmetic.WIDE else 1
        pairs = [(value, 0 if value else -math.inf)[:parts] for value in constants]
        first = torch.tensor(pairs, dtype=torch.float64, device=self._device)
        workspace = Workspace(1, self._program.slots, tiling(1, 1, self._device), first, sure=True)
        workspace.run(self._program, Matrices(row, tables.detach().to(self._device)[None]))
        exports = workspace.cells[0, :, :, 0].index_select(0, self._program.kept)
        cells, sure = torch.cat([first, exports]).to(precision.dtype), workspace.sure
        if precision.dtype != torch.float64:
            limits, sizes = torch.finfo(precision.dtype), exports.abs()
            sure &= ((sizes == 0) | ((sizes >= limits.tiny) & (sizes <= limits.max))).all()
        log_scale, is_sure = torch.cat([workspace.log_total(0), sure.double()]).tolist()
        return Shared(cells, log_scale, bool(is_sure))
