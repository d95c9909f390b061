"""`torchbp info`: the size of a model, and the cost of exact inference in it."""

import sys
from argparse import Namespace

import torchbp as tb
from torchbp.cli.options import Network, keywords
from torchbp.cli.output import write_lines
from torchbp.cli.terminal import aligned
from torchbp.errors import listed


def run(arguments: Namespace) -> None:
    model = tb.load(arguments.model)
    cost = tb.CliqueTreeBP(model, **keywords(arguments)).explain()
    write_lines(aligned([*_size(model), *_cost(cost)]), sys.stdout.buffer)
    if arguments.variables:
        write_lines(["", *aligned(_variables(model))], sys.stdout.buffer)


def _size(model: Network) -> list[tuple[str, str]]:
    sizes = [len(states) for states in model.states.values()]
    entries = sum(table.numel() for table in model.tables.values())
    rows = [
        ("kind", "Bayesian network" if isinstance(model, tb.BayesianNetwork) else "Markov network"),
        ("variables", f"{len(sizes):,}"),
        ("states", f"{sum(sizes):,}, at most {max(sizes, default=0):,} of one variable"),
        ("tables", f"{len(model.tables):,}, with {entries:,} entries"),
    ]
    if isinstance(model, tb.BayesianNetwork):
        counts = [len(parents) for parents in model.parents.values()]
        rows.append(("arcs", f"{sum(counts):,}, at most {max(counts, default=0)} to one variable"))
    return rows


def _cost(cost: tb.Explanation) -> list[tuple[str, str]]:
    bound = "at least " if cost.cliques is None else ""
    too_large = "does not fit in memory whole: if it cannot be sliced, use --engine loopy"
    verdict = "fits in memory" if cost.tractable else too_large
    return [
        ("width", f"{bound}{cost.width}"),
        ("largest clique", f"{bound}{cost.largest_entries:,} entries"),
        ("exact inference", verdict),
    ]


def _variables(model: Network) -> list[tuple[str, ...]]:
    rows = [(name, listed(states)) for name, states in model.states.items()]
    if not isinstance(model, tb.BayesianNetwork):
        return [("variable", "states"), *rows]
    with_parents = [(name, states, listed(model.parents[name])) for name, states in rows]
    return [("variable", "states", "parents"), *with_parents]
