"""The E step: how often the data is expected to use each entry of each table."""

import math
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbp.errors import EvidenceError, ImpossibleEvidenceError, warn
from torchbp.inference.engine import Engine
from torchbp.learning.data import Block, Source, blocks
from torchbp.learning.ranks import Ranks
from torchbp.learning.tables import LearnedTables


class Expected(NamedTuple):
    counts: Tensor  # [entries]
    log_likelihood: float
    weight: float  # Of all the cases.
    inferred: bool  # If not, the counts are the same under any tables.


class _Part(NamedTuple):
    block: Block
    counts: Tensor | None  # Known without inference where every case is complete.


class Expectation:
    """Reads this rank's cases, and answers for those of all the ranks."""

    def __init__(self, tables: LearnedTables, engine: Engine, source: Source, ranks: Ranks) -> None:
        self._tables, self._engine, self._source, self._ranks = tables, engine, source, ranks
        model = tables.model
        self._observed = np.zeros(len(model.variables), bool)
        self._checksum = 0  # Of the first reading of a shard.
        self._compared = False
        self._cases: int | None = None
        # Even a complete case does not show which cause of a noisy node took effect.
        self._countable = all(factor.rule is None for factor in model.factors.values())
        self._kept = None if source.streamed else list(self._parts())

    def __call__(self, logs: Tensor, advance: Callable[[int], object]) -> Expected:
        """`logs` is `[entries]`. `advance` is told of each number of cases done."""
        counts, total, weight, inferred = torch.zeros_like(logs), 0.0, 0.0, False
        for block, counted in self._parts() if self._kept is None else self._kept:
            if counted is None:
                inferred = True
                counted, log_likelihood = self._infer(block, logs)
            else:
                log_likelihood = weighted_sum(counted, logs)
                if log_likelihood == -math.inf:
                    used = [logs[cell] for cell in self._cells(block.indices)]
                    _refuse_impossible(block, sum(used, logs.new_zeros(1)))
            counts += counted
            total += log_likelihood
            weight += float(block.weights.sum())
            advance(len(block.weights))
        if not self._compared:
            self._compare_shards(total)
        own = torch.cat([counts.new_tensor([total, weight, inferred, self._cases]), counts])
        sums = self._ranks.sum(own)
        total, weight, inferring_ranks, cases = sums[:4].tolist()
        advance(int(cases) - (self._cases or 0))
        return Expected(sums[4:], total, weight, inferring_ranks > 0)

    def observed(self) -> np.ndarray:
        """For each variable, whether a case read so far observes it."""
        return self._ranks.sum(torch.from_numpy(self._observed).int()).numpy() > 0

    def _compare_shards(self, log_likelihood: float) -> None:
        self._compared = True
        shards = self._ranks.gather((self._cases, self._checksum, log_likelihood))
        if not any(cases for cases, *_ in shards):
            raise EvidenceError("The data has no cases.")
        if len(shards) > 1 and len(set(shards)) == 1:
            warn(
                f"All {len(shards):,} ranks gave fit the same cases, so each case counts "
                f'{len(shards):,} times. Give each rank its own shard, or pass group="local".'
            )

    def _parts(self) -> Iterator[_Part]:
        cases = 0
        for block in blocks(self._source.chunks(), self._tables.model):
            cases += len(block.numbers)
            seen = block.indices.numpy() >= 0
            self._observed |= seen.any(0)
            if self._ranks.count > 1 and not self._compared:
                self._checksum = zlib.crc32(block.indices.numpy().data, self._checksum)
            complete = torch.from_numpy(seen.all(1))
            if block.soft or not self._countable or not complete.any():
                yield _Part(block, None)
                continue
            counted = block.where(complete)
            yield _Part(counted, self._count(counted))
            if not complete.all():
                yield _Part(block.where(~complete), None)
        if self._cases not in (None, cases):
            raise EvidenceError(
                f"The stream gave {self._cases:,} cases and then {cases:,}. "
                "It must give the same cases each time it is read."
            )
        self._cases = cases

    def _cells(self, indices: Tensor) -> Iterator[np.ndarray]:
        """For each table, `[cases]`: the entry of the vector that each complete case uses."""
        model, columns = self._tables.model, np.ascontiguousarray(indices.numpy().T)
        for key, factor in model.factors.items():
            cell = np.zeros(len(indices), np.int64)
            for name in factor.scope:
                cell *= len(model.states[name])
                cell += columns[model.position(name)]
            yield cell + self._tables.vector.span(key).start

    def _count(self, block: Block) -> Tensor:
        counts = np.zeros(len(self._tables.learned))
        for cell in self._cells(block.indices):
            np.add.at(counts, cell, block.weights.numpy())
        return torch.from_numpy(counts)

    def _infer(self, block: Block, logs: Tensor) -> tuple[Tensor, float]:
        """The expected counts are the gradient of the log-likelihood with respect to the logs."""
        with torch.enable_grad():
            logs = logs.clone().requires_grad_()
            vector = self._tables.vector.bind(logs)._replace(keeps_barren=True)
            by_case = self._engine.log_evidence(block.indices, **block.soft, vector=vector)
        values = by_case.detach().to("cpu", torch.float64)
        log_likelihood = weighted_sum(block.weights, values)
        if log_likelihood == -math.inf:
            _refuse_impossible(block, values)
        if not by_case.requires_grad:
            return torch.zeros_like(logs), log_likelihood
        weights = block.weights.to(by_case)
        (counts,) = torch.autograd.grad(by_case, logs, weights, materialize_grads=True)
        # An approximate engine, or rounding, can leave a count just under zero.
        return counts.clamp_min(0), log_likelihood


def weighted_sum(weights: Tensor, logs: Tensor) -> float:
    """In which a weight of zero cancels a log of zero."""
    return float((weights.numpy() * np.where(weights.numpy() > 0, logs.numpy(), 0)).sum())


def _refuse_impossible(block: Block, log_likelihoods: Tensor) -> None:
    case = block.numbers[(log_likelihoods == -math.inf) & (block.weights > 0)][0]
    raise ImpossibleEvidenceError(
        f"Case {int(case)} (counting from 0) has probability zero under the starting tables. "
        "Leave it out, or start from tables that allow it."
    )
