"""`torchbp query`: posterior marginals for one case or for a file of cases."""

from argparse import Namespace
from collections.abc import Mapping
from contextlib import closing

import numpy as np
import torch

import torchbp as tb
from torchbp.cli.arguments import ROW_FORMATS
from torchbp.cli.batches import Batch, batches
from torchbp.cli.options import chosen_engine, chosen_targets
from torchbp.cli.output import chosen_format, opened_output, write_lines
from torchbp.cli.tally import tallied
from torchbp.cli.terminal import aligned
from torchbp.io.results import by_case, posterior_rows, write_results
from torchbp.io.uai_results import mar_lines, pr_lines

_BAR_WIDTH = 20
_UAI_FORMATS = ("mar", "pr")


def run(arguments: Namespace) -> None:
    kind = chosen_format(arguments, [*ROW_FORMATS, *_UAI_FORMATS])
    if kind in _UAI_FORMATS and arguments.targets:
        raise tb.FormatError(f"{kind.upper()} results name no variables, so leave out --targets.")
    model = tb.load(arguments.model)
    engine = chosen_engine(arguments, model)
    targets = [] if kind == "pr" else chosen_targets(arguments, model)
    sizes = [len(model.states[name]) for name in targets]

    with (
        tallied(arguments.tol) as tally,
        opened_output(arguments) as stream,
        closing(batches(arguments, model, sum(sizes))) as cases,
    ):

        def score(batch: Batch) -> tb.Posterior:
            tally.add(posterior := engine.marginals(batch.evidence, variables=targets))
            return posterior

        if kind == "mar":
            write_lines(mar_lines((_marginals(score(batch)) for batch in cases), sizes), stream)
        elif kind == "pr":
            write_lines(pr_lines(by_case(score(batch).log_evidence) for batch in cases), stream)
        elif kind or arguments.cases is not None:
            rows = (posterior_rows(batch.kept, score(batch)) for batch in cases)
            write_results(rows, stream, kind or "csv")
        else:
            (case,) = cases
            write_lines(_table(score(case), model.states, case.evidence), stream)


def _marginals(posterior: tb.Posterior) -> np.ndarray:
    return torch.atleast_2d(posterior.flat).numpy(force=True)


def _table(
    posterior: tb.Posterior, states: Mapping[str, tuple[str, ...]], observed: Mapping[str, str]
) -> list[str]:
    """The lines that show one case to a reader."""
    rows = [("variable", "state", "probability")]
    for name, marginal in posterior.items():
        for index, (state, p) in enumerate(zip(states[name], marginal.tolist(), strict=True)):
            # Fixed decimals would show a rare state as an impossible one.
            number = f"{p:.1e}" if 0 < p < 5e-5 else f"{p:.4f}"
            mark = "observed" if observed.get(name) == state else "#" * round(p * _BAR_WIDTH)
            rows.append(("" if index else name, state, f"{number:>11}  {mark}"))
    return [*aligned(rows), "", f"log evidence: {float(posterior.log_evidence):z.4f}"]
