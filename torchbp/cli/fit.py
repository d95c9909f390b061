"""`torchbp fit`: a network's tables from a file of cases."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import torchbp as tb
from torchbp.cli.options import keywords
from torchbp.cli.output import refuse_overwriting_inputs
from torchbp.cli.terminal import aligned
from torchbp.io.evidence import read_cases
from torchbp.io.formats import check_writable


def run(arguments: Namespace) -> None:
    model = tb.load(arguments.model)
    check_writable(arguments.output)
    refuse_overwriting_inputs(arguments)
    frozen = {model.variables[model.position(name)] for name in arguments.freeze}
    weight_column = [] if arguments.weights is None else [arguments.weights]

    def chunks() -> Iterator[tb.Chunk]:
        for cases in read_cases(arguments.cases, model, [*arguments.keep, *weight_column]):
            indices = torch.from_numpy(cases.indices(0, cases.count, len(model.variables)))
            weights = [_numbers(cases.kept[name], name) for name in weight_column]
            yield tb.Chunk(indices, *weights)

    result = tb.fit(
        model,
        chunks if arguments.stream else chunks(),
        learn=[key for key in model.factors if key not in frozen],
        generator=torch.Generator().manual_seed(arguments.seed % 2**64),
        group="local",
        **keywords(arguments, "prior", "start", "restarts", "max_iter", "tol"),
    )
    tb.save(result.model, arguments.output)
    rows = [
        ("updates", f"{len(result.log_likelihoods):,}"),
        ("converged", "yes" if result.converged else "no"),
        ("log-likelihood", f"{result.log_likelihoods[-1]:z.2f} before the last update"),
    ]
    print(*aligned(rows), sep="\n")


def _numbers(cells: Any, name: str) -> np.ndarray:
    try:
        return cells.cast("float64").to_numpy(zero_copy_only=False)
    except (ValueError, NotImplementedError) as cause:
        raise tb.EvidenceError(f"The weights in {name} must be numbers. {cause}.") from None
