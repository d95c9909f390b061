"""How runs progress: the convergence of loopy BP, and the log-likelihood of learning."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

import torchbp as tb
from torchbp.plot.picture import PLAIN_TEXT, Picture, shortened


def convergence(posteriors: tb.Posterior | Mapping[str, tb.Posterior]) -> Picture:
    """The share of the possible cases that have converged after each sweep of `LoopyBP`.

    A dict of posteriors gives one curve for each, named by its key.
    """
    runs = _named(posteriors, "iterations", "Only a result of LoopyBP has a convergence curve.")
    picture, axes = _chart("sweeps", "cases converged")
    for posterior in runs.values():
        sweeps = posterior.iterations[posterior.possible].numpy(force=True)
        converged = posterior.converged[posterior.possible].numpy(force=True)
        counts = np.bincount(sweeps[converged], minlength=1 + sweeps.max(initial=1))
        axes.plot(counts.cumsum() / max(len(sweeps), 1), drawstyle="steps-post")
    axes.set_ylim(-0.03, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _name_curves(axes, list(runs))
    return picture


def learning(results: tb.FitResult | Mapping[str, tb.FitResult]) -> Picture:
    """The log-likelihood of the data before each update of `fit`.

    A dict of results gives one curve for each, named by its key.
    """
    runs = _named(results, "log_likelihoods", "Only a result of fit has a learning curve.")
    picture, axes = _chart("updates", "log-likelihood")
    for result in runs.values():
        axes.plot([float(value) for value in result.log_likelihoods], marker=".")
    axes.ticklabel_format(axis="y", useOffset=False)
    _name_curves(axes, list(runs))
    return picture


def _named(given: Any, needed: str, refusal: str) -> Mapping[Any, Any]:
    """One result or a dict of them, as a dict. Each must have the attribute `needed`."""
    several = isinstance(given, Mapping) and not isinstance(given, tb.Posterior)
    runs = given if several else {"": given}
    if any(getattr(run, needed, None) is None for run in runs.values()):
        raise tb.EvidenceError(refusal)
    return runs


def _chart(across: str, up: str) -> tuple[Picture, Axes]:
    picture = Picture(figsize=(5.5, 3.4), layout="constrained")
    axes = picture.add_subplot(xlabel=across, ylabel=up)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    return picture, axes


def _name_curves(axes: Axes, names: Sequence[Any]) -> None:
    if any(name != "" for name in names):
        legend = axes.legend(axes.lines, list(map(shortened, names)), frameon=False)
        for text in legend.get_texts():
            text.set(**PLAIN_TEXT)
