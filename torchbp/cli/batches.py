"""The cases of a command, a batch at a time, with a progress bar."""

import sys
from argparse import Namespace
from collections.abc import Generator
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

import torchbp as tb
from torchbp.cli.options import Network, given_evidence
from torchbp.cli.output import is_terminal
from torchbp.io.assignments import read_assignments
from torchbp.io.evidence import read_cases

# A batch has about this many cells of input and result, which bounds memory at any length of file.
BATCH_CELLS = 8_000_000


class Batch(NamedTuple):
    evidence: Any  # State indices `[cases, variables]`, or the labels of a single case.
    kept: dict[str, Any]  # An Arrow array `[cases]` for each column of --keep.


def batches(
    arguments: Namespace, model: Network, result_cells: int
) -> Generator[Batch, None, None]:
    """The cases in order, in one or more batches. A case's result has `result_cells` numbers."""
    if arguments.cases is None:
        yield Batch(given_evidence(arguments, model), {})
        return
    width = len(model.variables)
    step = max(1, BATCH_CELLS // (1 + width + result_cells))
    given = read_assignments(arguments.evidence, model)
    fixed = {model.position(name): index for name, index in given.items()}
    read = 0
    with _progress_bar(arguments) as bar:
        for cases in read_cases(arguments.cases, model, arguments.keep):
            if clash := fixed.keys() & cases.variables:
                name = model.variables[min(clash)]
                raise tb.EvidenceError(f"{name} is given both by --evidence and in --cases.")
            read += cases.count
            bar.total = max(read, round(read / cases.progress)) if cases.progress else None
            for start in range(0, max(cases.count, 1), step):
                stop = min(start + step, cases.count)
                indices = cases.indices(start, stop, width)
                indices[:, list(fixed)] = list(fixed.values())
                kept = {name: cells[start:stop] for name, cells in cases.kept.items()}
                yield Batch(torch.from_numpy(indices), kept)
                bar.update(stop - start)


def _progress_bar(arguments: Namespace) -> tqdm:
    # Rows that go to the same terminal would run into the bar.
    hidden = not sys.stderr.isatty() or is_terminal(arguments.output)
    return tqdm(unit=" cases", unit_scale=True, leave=False, disable=hidden)
