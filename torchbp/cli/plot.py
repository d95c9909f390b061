"""`torchbp plot`: a picture of a model's posteriors, or of a cluster graph."""

from argparse import Namespace

import torchbp as tb
from torchbp import plot
from torchbp.cli.options import chosen_engine, chosen_targets, given_evidence
from torchbp.cli.output import opened_output
from torchbp.cli.tally import tallied


def run(arguments: Namespace) -> None:
    kind = plot.format_of(arguments.output)
    model = tb.load(arguments.model)
    with tallied(arguments.tol) as tally, opened_output(arguments) as stream:
        if arguments.graph:
            build = getattr(tb.ClusterGraph, arguments.graph.replace("-", "_"))
            picture = plot.cluster_graph(build(model))
        else:
            evidence, targets = given_evidence(arguments, model), chosen_targets(arguments, model)
            posterior = chosen_engine(arguments, model).marginals(evidence, targets)
            tally.add(posterior)
            picture = plot.network(model, evidence, posterior=posterior)
        stream.write(picture.render(kind, arguments.dpi))
