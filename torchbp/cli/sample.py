"""`torchbp sample`: exact samples from the posterior of one case, or of each case of a file."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
import torch

import torchbp as tb
from torchbp.cli.arguments import ROW_FORMATS
from torchbp.cli.batches import BATCH_CELLS, Batch, batches
from torchbp.cli.options import chosen_engine, chosen_targets
from torchbp.cli.output import chosen_format, opened_output
from torchbp.cli.tally import tallied
from torchbp.io.results import label_rows, write_results


def run(arguments: Namespace) -> None:
    kind = chosen_format(arguments, ROW_FORMATS) or "csv"
    model = tb.load(arguments.model)
    engine, targets = chosen_engine(arguments, model), chosen_targets(arguments, model)
    states = {name: model.states[name] for name in targets}
    positions = list(map(model.position, targets))
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if arguments.seed is None else arguments.seed)
    # A batch holds a single case before its samples come in parts, so a case's rows stay together.
    count, width = arguments.count, len(model.variables)
    part = max(1, BATCH_CELLS // max(width, 1))

    with (
        tallied() as tally,
        opened_output(arguments) as stream,
        closing(batches(arguments, model, count * width)) as cases,
    ):

        def rows(batch: Batch) -> Iterator[Any]:
            for start in range(0, count, part):
                samples = engine.sample(min(part, count - start), batch.evidence, generator)
                by_case = samples[None] if samples.ndim == 2 else samples.transpose(0, 1)
                if not start:
                    tally.count((by_case[:, 0] >= 0).all(-1))
                case = np.arange(len(by_case)).repeat(len(samples))
                indices = by_case[..., positions].flatten(0, 1).numpy(force=True)
                kept = {name: cells.take(case) for name, cells in batch.kept.items()}
                yield label_rows(kept, states, indices)

        write_results((each for batch in cases for each in rows(batch)), stream, kind)
