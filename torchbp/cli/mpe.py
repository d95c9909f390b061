"""`torchbp mpe`: the most probable states, for one case or for a file of cases."""

from argparse import Namespace
from collections.abc import Mapping
from contextlib import closing

import torchbp as tb
from torchbp.cli.arguments import ROW_FORMATS
from torchbp.cli.batches import Batch, batches
from torchbp.cli.options import chosen_engine, chosen_targets
from torchbp.cli.output import chosen_format, opened_output, write_lines
from torchbp.cli.tally import tallied
from torchbp.cli.terminal import aligned
from torchbp.io.results import assignment_rows, write_results


def run(arguments: Namespace) -> None:
    kind = chosen_format(arguments, ROW_FORMATS)
    model = tb.load(arguments.model)
    engine, targets = chosen_engine(arguments, model), chosen_targets(arguments, model)
    states = {name: model.states[name] for name in targets}

    with (
        tallied(arguments.tol) as tally,
        opened_output(arguments) as stream,
        closing(batches(arguments, model, len(model.variables))) as cases,
    ):

        def solve(batch: Batch) -> tb.Assignment:
            if arguments.targets:
                best = engine.marginal_map(targets, batch.evidence)
            else:
                best = engine.mpe(batch.evidence)
            tally.add(best)
            return best

        if kind or arguments.cases is not None:
            rows = (assignment_rows(batch.kept, states, solve(batch)) for batch in cases)
            write_results(rows, stream, kind or "csv")
        else:
            (case,) = cases
            write_lines(_table(solve(case), case.evidence), stream)


def _table(best: tb.Assignment, observed: Mapping[str, str]) -> list[str]:
    """The lines that show one case to a reader."""
    rows = [(name, best[name], "observed" * (name in observed)) for name in best.variables]
    lines = aligned([("variable", "state", ""), *rows])
    return [*lines, "", f"log probability: {float(best.log_prob):z.4f}"]
