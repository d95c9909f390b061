"""A small plan's own kernel, which keeps every number in registers."""

import hashlib
import linecache
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl

from torchbp.backends.base import Outputs
from torchbp.backends.triton import columns, numbers
from torchbp.backends.triton.circuit import Circuit
from torchbp.backends.triton.launching import THREADS, Matrices, launch, strided
from torchbp.backends.triton.sharing import Shared
from torchbp.backends.triton.source import source_of
from torchbp.backends.triton.steps import Size

# Compiling takes seconds, once for each plan and machine, so it waits for a batch this large.
FEWEST_CASES = 2**16
# Beyond this many multiply-adds, the time to compile and the spilled registers undo the gain.
_MOST_WORK = 15_000
# What a guarded one counts for.
_GUARDED_WORK = 4
# The interpreter takes as long over many lanes as over few.
_INTERPRETED_LANES = 2**14
# Told that columns are neighbours, the compiler would spread a case over many threads, and have
# each of them repeat all its arithmetic.
_STRIDES = "index_row", "index_step", "given_row", "given_step"


def suits_unrolling(size: Size, cases: float, guarded: bool) -> bool:
    work = max(size.multiply_adds, size.cells // 2) * (_GUARDED_WORK if guarded else 1)
    return cases >= FEWEST_CASES and work <= _MOST_WORK


class Unrolled:
    def __init__(self, circuit: Circuit) -> None:
        self._circuit = circuit
        self._kernels: dict[bool, Any] = {}

    def run(self, shared: Shared, matrices: Matrices, outputs: Outputs, guarded: bool) -> None:
        if guarded not in self._kernels:
            self._kernels[guarded] = _kernel(source_of(self._circuit, guarded))
        cells, cases = shared.cells, len(outputs.sure)
        lanes = THREADS if cells.is_cuda else min(triton.next_power_of_2(cases), _INTERPRETED_LANES)
        programs, columns = (
            -(-cases // lanes),
            0 if outputs.gradient is None else len(outputs.gradient),
        )
        sums = cells.new_empty(programs, max(columns, 1), dtype=torch.float64)
        launch(
            self._kernels[guarded],
            (programs,),
            cells.device,
            *(cells, 0),
            *strided(matrices.indices, cells),
            *strided(matrices.given, cells),
            strided(matrices.results, cells)[0],
            *(outputs.log_total, outputs.sure.view(torch.int8), sums, cases),
            *(shared.log_scale, int(shared.sure), lanes),
            # Left to itself, the assembler gives a large kernel 32 registers, and spills.
            maxnreg=255,
        )
        if outputs.gradient is not None:
            outputs.gradient.copy_(sums[:, :columns].sum(0))


@lru_cache(maxsize=64)
def _kernel(source: str) -> Any:
    """Triton keys its cache on disk by the source, which holds no value of any table."""
    name = f"<unrolled {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    namespace = {**vars(numbers), **vars(columns), "tl": tl, "__name__": __name__}
    # Triton reads a function's source through `inspect`, which looks here for that of no file.
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), namespace)
    return triton.jit(
        namespace["unrolled"],
        do_not_specialize=[*_STRIDES, "nought", "cases", "tables_sure"],
        do_not_specialize_on_alignment=["indices", "given", "results", "log_total", "sure"],
    )
