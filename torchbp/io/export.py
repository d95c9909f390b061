"""What the writers share: a model's tables as checked arrays and as text."""

from collections.abc import Iterator
from math import prod

import numpy as np

from torchbp.errors import FormatError
from torchbp.io.source import MOST_CELLS
from torchbp.models import BayesianNetwork, Model
from torchbp.models.factor import Key, check_factor, describe_table
from torchbp.models.rules import written_out


def as_bayesian(model: Model, format_name: str) -> BayesianNetwork:
    if not isinstance(model, BayesianNetwork) or not model.variables:
        raise FormatError(
            f"{format_name} holds a Bayesian network of one or more variables, not {model!r}. "
            "UAI holds Markov networks too."
        )
    return model


def full_table(model: Model, key: Key) -> np.ndarray:
    """A factor's weights or a CPT's probabilities in float64: `[states of each variable...]`."""
    factor = model.factors[key]
    check_factor(key, factor, model.states)
    table = factor.table.detach().cpu().double()
    if factor.rule is not None:
        sizes = [len(model.states[name]) for name in factor.scope]
        if prod(sizes) > MOST_CELLS:
            raise FormatError(
                f"{describe_table(key, factor.scope)} is structured, over {len(sizes):,} variables."
                f" Written out in full it would pass the limit of {MOST_CELLS:,} cells."
            )
        return written_out(factor.rule, sizes, table.numpy())
    if factor.log:
        logs, table = table, table.exp()
        if (logs.isfinite() != table.log().isfinite()).any():
            cause = "holds logs whose weights lie outside the range of float64"
            raise FormatError(f"{describe_table(key, factor.scope)} {cause}.")
    if factor.normalize:
        table = table / table.sum(-1, keepdim=True)
    return table.numpy()


def row_texts(model: Model, key: Key, separator: str = " ") -> Iterator[str]:
    """Each row along the last axis of a table, in the fewest digits that keep every value."""
    table = np.atleast_1d(full_table(model, key))
    for row in table.reshape(-1, table.shape[-1]):
        yield separator.join(map(repr, row.tolist()))
