"""Fitting a Bayesian network's tables by expectation maximisation, or by counting."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor
from tqdm import tqdm

from torchbp.errors import (
    ConvergenceWarning,
    ModelError,
    require_at_least,
    require_engine_class,
    require_option,
    warn,
)
from torchbp.inference import CliqueTreeBP
from torchbp.inference.engine import Engine
from torchbp.learning.agreement import option_parts, problem_parts
from torchbp.learning.data import Chunk, Source, as_shard, source_of
from torchbp.learning.edges import DeclaredStates, network_of
from torchbp.learning.expectation import Expectation, weighted_sum
from torchbp.learning.ranks import Group, Ranks, together
from torchbp.learning.starts import has_twin_states, random_logs, with_prior
from torchbp.learning.tables import Learn, LearnedTables, row_sums
from torchbp.models import BayesianNetwork, Model

_RESTARTS_FOR_TWINS = 3


@dataclass(frozen=True, slots=True)
class FitResult:
    model: BayesianNetwork
    log_likelihoods: list[float]  # The data's total before each update.
    objectives: list[float]  # The same plus the log prior, which is what EM raises.
    converged: bool


class _Run(NamedTuple):
    logs: Tensor
    log_likelihoods: list[float]
    objectives: list[float]
    converged: bool


class _Problem(NamedTuple):
    tables: LearnedTables
    expectation: Expectation
    original: Tensor  # [entries]: the logs of the model's own tables.
    pseudo_counts: Tensor  # [entries]
    max_iter: int
    tol: float
    ranks: Ranks


@torch.inference_mode(False)
def fit(
    model: Any,
    data: Any,
    *,
    prior: float | Mapping[str, Any] = 0.0,
    learn: Learn = True,
    weights: Any = None,
    likelihoods: Any = None,
    log_likelihoods: Any = None,
    max_iter: int = 200,
    tol: float = 1e-6,
    start: Literal["model", "random"] = "model",
    restarts: int | None = None,
    generator: torch.Generator | None = None,
    states: DeclaredStates | None = None,
    progress: bool | None = None,
    group: Group = None,
    engine: Callable[..., Engine] = CliqueTreeBP,
    **options: Any,
) -> FitResult:
    """The tables that make `data` most probable, in a copy of `model`.

    `model` is a Bayesian network, or a list of (parent, child) edges; `states` then declares the
    variables whose states the data does not show. `data` is evidence in any form, an iterable of
    chunks of it, or a function that returns one. `weights` is `[cases]`.

    `prior` is the pseudo-count added to each cell, or a dict of them by table. EM stops when an
    update gains less than `tol` for each case, and `tol=0` makes exactly `max_iter` updates.
    `restarts` more runs begin at random tables, and the best run wins. By default there are some
    only if the start does not tell the states of a latent variable apart. `options` go to `engine`.

    In a `torch.distributed` job every rank of `group`, by default all, calls this with its own
    shard, and each gets the result for all the data. `group="local"` fits this rank's data alone.
    """
    with together(group) as ranks:
        _check_options(max_iter, tol, start, restarts, generator)
        require_engine_class(engine)
        whole = Chunk(data, weights, likelihoods, log_likelihoods)
        source = source_of(as_shard(whole) if ranks.count > 1 else whole)
        model, source = _network(model, source, states, ranks)
        tables, original, pseudo_counts = with_prior(model, learn, prior)
        options = {"dtype": torch.float64, **options}
        solver = engine(tables.model, **options)
        if ranks.count > 1:
            options |= {"max_iter": max_iter, "tol": tol, "start": start, "restarts": restarts}
            options |= {"engine": type(solver).__name__}
            ranks.require_same(problem_parts(model, tables, pseudo_counts) | option_parts(options))
        expectation = Expectation(tables, solver, source, ranks)
        problem = _Problem(tables, expectation, original, pseudo_counts, max_iter, tol, ranks)
        runs = _runs(problem, start, restarts, generator, progress)
    best = max(runs, key=lambda run: run.objectives[-1])
    if tol and not best.converged:
        warn(f"EM had not converged after {max_iter:,} updates. Allow it more.", ConvergenceWarning)
    fitted = tables.to_model(best.logs, filter(tables.is_learned, tables.ties))
    return FitResult(cast(BayesianNetwork, fitted), *best[1:])


def _network(
    model: Any, source: Source, states: DeclaredStates | None, ranks: Ranks
) -> tuple[BayesianNetwork, Source]:
    ranks.require_same({"the kind of model": isinstance(model, Model)})
    if not isinstance(model, Model):
        example = 'a dict of labels or counts, such as {"kind": 2}'
        require_option("states", states, isinstance(states, Mapping | None), example)
        return network_of(model, source, states or {}, ranks)
    if states is not None:
        raise ModelError("states= goes with a list of edges. A network has its states already.")
    if not isinstance(model, BayesianNetwork):
        raise ModelError(
            "fit learns Bayesian networks. For a Markov network, maximise log_prob of a "
            "torchbp.nn.BeliefLayer."
        )
    return model, source


def _runs(
    problem: _Problem,
    start: str,
    restarts: int | None,
    generator: torch.Generator | None,
    progress: bool | None,
) -> list[_Run]:
    tables, ranks = problem.tables, problem.ranks

    def drawn() -> Tensor:
        # Every rank draws, so that generators which were in step stay so.
        return ranks.first(random_logs(tables, generator))

    hidden = True if ranks.rank else None if progress is None else not progress
    with tqdm(unit=" cases", unit_scale=True, leave=False, disable=hidden) as bar:
        first = problem.original if start == "model" else drawn()
        runs = [_climb(problem, first, bar)]
        if restarts is None:
            stuck = has_twin_states(tables, first, problem.expectation.observed())
            restarts = _RESTARTS_FOR_TWINS if any(ranks.gather(stuck)) else 0
        return runs + [_climb(problem, drawn(), bar) for _ in range(restarts)]


def _climb(problem: _Problem, logs: Tensor, bar: tqdm) -> _Run:
    log_likelihoods: list[float] = []
    objectives: list[float] = []
    converged = False
    while not converged and len(objectives) < problem.max_iter:
        expected = problem.expectation(logs, bar.update)
        # Ranks that rounded this differently could disagree on when to stop.
        log_prior = logs.new_tensor([weighted_sum(problem.pseudo_counts, logs)])
        objective = expected.log_likelihood + problem.ranks.first(log_prior).item()
        gain = objective - objectives[-1] if objectives else math.inf
        converged = not expected.inferred or abs(gain) < problem.tol * (expected.weight or 1)
        log_likelihoods.append(expected.log_likelihood)
        objectives.append(objective)
        logs = _maximise(problem, expected.counts)
        note = f"update {len(objectives)}, log-likelihood {expected.log_likelihood:.8g}"
        bar.set_postfix_str(note, refresh=False)
    return _Run(logs, log_likelihoods, objectives, converged)


def _maximise(problem: _Problem, counts: Tensor) -> Tensor:
    """A row without any count is the model's own."""
    rows = problem.tables.vector.rows
    if rows is None:
        return problem.original
    counts = counts + problem.pseudo_counts
    totals = row_sums(counts, rows)
    updated = problem.tables.learned & (totals > 0)
    return (counts.log() - totals.log()).where(updated, problem.original)


def _check_options(
    max_iter: object, tol: object, start: object, restarts: object, generator: object
) -> None:
    require_at_least("max_iter", max_iter, 1, whole=True)
    require_at_least("tol", tol, 0)
    require_option("start", start, start in ("model", "random"), '"model" or "random"')
    if restarts is not None:
        require_at_least("restarts", restarts, 0, whole=True)
    example = "a torch.Generator, such as torch.Generator().manual_seed(0)"
    require_option("generator", generator, isinstance(generator, torch.Generator | None), example)
