"""Message passing on one cluster graph: its plans, and running a call through them."""

import math
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbp.backends.base import Inputs, Outputs, Request
from torchbp.backends.choice import passing_executable_for
from torchbp.graphs.clusters import Clusters
from torchbp.graphs.schedules import Schedule
from torchbp.inference.cache import RecentCache
from torchbp.inference.call import Call
from torchbp.inference.decoder import Decoder
from torchbp.inference.engine import Answer, Snapshot
from torchbp.inference.evidence import check_indices
from torchbp.inference.given_tables import Role
from torchbp.inference.machine import BYTES_PER_REPORTED_ENTRY, Options
from torchbp.inference.model_tables import Structure
from torchbp.inference.passing_route import Differentiation, bridged
from torchbp.inference.precision import (
    DOUBLE,
    Ladder,
    empty,
    empty_outputs,
    outgrows_float32,
    precisions,
    put_rows,
)
from torchbp.inference.results import Explanation
from torchbp.inference.rounds import FIRST_ROUND, Prepared, Settings, cases_that_fit, run_rounds
from torchbp.inference.transfer import to_device
from torchbp.inference.weights import Weigher
from torchbp.plan.passing import Readout, Wiring
from torchbp.plan.query import Table

_MOST_PLANS = 16
ALL_BELIEFS = "all"


class Question(NamedTuple):
    """A schedule and a readout, made only if no plan is cached under the first two fields."""

    about: Hashable
    sent: Hashable
    make: Callable[[Wiring], tuple[Schedule, Readout]]


class Passer:
    """Valid for one `Structure` of a model."""

    def __init__(self, structure: Structure, graph: Clusters) -> None:
        self.structure, self.graph = structure, graph
        sizes = np.array(structure.sizes, np.int64)
        sepsets, scopes = (
            rows.looked_up(sizes).products() for rows in (graph.sepsets, graph.scopes)
        )
        self._message_bytes = 16 * int(sepsets.sum())
        self._belief_bytes = BYTES_PER_REPORTED_ENTRY * int(scopes.max(initial=0))
        # The Bethe total of CPTs is near 0, so their rounding would show in it.
        tables = len(structure.tables) * structure.conditional
        self._needs_float64 = outgrows_float32(tables, structure.sizes)
        self._plans: RecentCache[Hashable, Prepared] = RecentCache(_MOST_PLANS)
        self._weighers: RecentCache[Hashable, Weigher] = RecentCache(_MOST_PLANS)

    def answer(
        self,
        call: Call,
        snapshot: Snapshot,
        options: Options,
        question: Question,
        settings: Settings,
        log: bool = False,
        messages: Tensor | None = None,
    ) -> Answer:
        """`messages` are `[cases or 1, entries]` to start from, one message after another.

        If the question's readout is the decoder's, the answer is an assignment and its log weight.
        """
        self._require_room(call, options, question)
        observed = bool(call.evidence.variables)
        prepared = self._prepared(call, snapshot, question, observed)
        passing, executable, ladder, _ = prepared
        request = _request(snapshot, log)
        least, per_case = executable.working_bytes(request)

        def require_room(needed: int) -> None:
            if needed > options.memory_limit:
                work = executable.multiply_adds() * settings.max_iter
                raise self._described(call, options, snapshot.backend, 1, work, needed).refusal()

        require_room(least)

        columns = passing.marginal_columns + passing.per_case_columns + passing.index_columns
        resumes = messages is not None or (settings.tolerance and settings.max_iter > FIRST_ROUND)
        columns += passing.message_columns * bool(resumes)
        length, room = options.chunks(call.rows, columns, lambda: least + per_case * call.rows)
        if passing.maximises:
            # Assignments are decoded on the host, in chunks of the size that suits it.
            on_host = options._replace(device=torch.device("cpu"))
            length = min(length, on_host.chunks(call.rows, columns)[0])
        if per_case:
            length = min(length, cases_that_fit(per_case, room, options.device))
        order = (
            torch.from_numpy(np.argsort(passing.messages.entries()))
            if messages is not None
            else None
        )
        rungs = precisions(
            call.working_dtype(torch.float64 if self._needs_float64 else options.dtype),
            executable.plain_pays,
        )
        run, device = partial(run_rounds, prepared, request, settings, room), options.device
        decode = self._decoding(call) if passing.maximises else None
        differentiation = Differentiation(
            snapshot.backend,
            prepared,
            lambda: self._prepared(call, snapshot._replace(backend="einsum"), question, observed),
            options,
            settings.damping,
            log,
            messages is not None and messages.requires_grad,
            require_room,
        )

        def solve(start: int, stop: int) -> Outputs:
            indices, own = call.indices_on(device, start, stop), call.per_case(start, stop, device)
            check = partial(check_indices, indices, call.evidence, call.model, start)
            if messages is not None:
                rows = to_device(messages.expand(call.rows, -1)[start:stop, order], device)
                own = rows if own is None else torch.cat([own, rows], 1)
            indices = call.in_model_order(indices) if observed else indices
            inputs = Inputs(snapshot.shared, own, indices)
            if snapshot.differentiable and not request.differentiable:
                return bridged(differentiation, partial(forward, check), inputs)
            found = forward(check, inputs)
            return decode(inputs, found) if decode else found

        def forward(check: Callable[[], None], inputs: Inputs) -> Outputs:
            cases, columns = len(inputs.indices), passing.marginal_columns
            blank = empty_outputs(cases, columns, rungs[0].dtype, device, sweeps=True)
            return ladder.answer(run, inputs, blank, rungs, check, request.differentiable)

        if 0 < call.rows <= length:
            results = solve(0, call.rows)
        else:
            width = len(self.structure.everything) if decode else passing.marginal_columns
            flat = empty((call.rows, width), torch.int64 if decode else options.dtype, device)
            results = empty_outputs(call.rows, 0, options.dtype, device, sweeps=True)
            results = results._replace(marginals=flat)
            for start in range(0, call.rows, length):
                stop = min(start + length, call.rows)
                put_rows(results, torch.arange(start, stop, device=device), solve(start, stop))

        flat, log_total, _, sweeps, _ = results
        assert sweeps is not None
        if not decode:
            if (impossible := log_total == -math.inf).any():
                flat = flat.masked_fill(impossible[:, None], math.nan)
            flat = flat.to(options.dtype)
        return Answer(flat, log_total.to(options.dtype), sweeps > 0, sweeps.abs())

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.graph, self.structure.sizes, len(self.structure.everything))

    def explanation(
        self,
        call: Call,
        snapshot: Snapshot,
        options: Options,
        question: Question,
        settings: Settings,
        cases: int,
    ) -> Explanation:
        prepared = self._prepared(call, snapshot, question, observed=True)
        request = _request(snapshot, log=False)
        return self._explanation(call, options, prepared, request, cases, settings, snapshot)

    def _require_room(self, call: Call, options: Options, question: Question) -> None:
        """Refuse, before planning, a graph whose messages or reported beliefs cannot fit."""
        needed = self._message_bytes + self._belief_bytes * (question.about == ALL_BELIEFS)
        if needed > options.memory_limit:
            raise self._described(call, options, "", 1, 0, needed).refusal()

    def _explanation(
        self,
        call: Call,
        options: Options,
        prepared: Prepared,
        request: Request,
        cases: int,
        settings: Settings,
        snapshot: Snapshot,
    ) -> Explanation:
        least, per_case = prepared.executable.working_bytes(request)
        peak = max(least, min(least + per_case * (cases - 1), options.memory_limit))
        work = prepared.executable.multiply_adds() * settings.max_iter
        return self._described(call, options, snapshot.backend, cases, work, peak)

    def _described(
        self, call: Call, options: Options, backend: str, cases: int, work: int, peak: int
    ) -> Explanation:
        scopes = self.graph.scopes
        entries = scopes.looked_up(np.array(self.structure.sizes, np.int64)).products()
        largest = scopes[int(entries.argmax())] if len(scopes) else ()
        return Explanation(
            backend=backend,
            cases=cases,
            cliques=len(scopes),
            width=int(scopes.lengths.max(initial=1)) - 1,
            largest_clique=call.names(largest),
            largest_entries=int(entries.max(initial=1)),
            multiply_adds=work,
            peak_bytes=peak,
            memory_limit=options.memory_limit,
        )

    def _tables(self, roles: tuple[Role, ...]) -> tuple[list[Table], list[Table], int]:
        """A call's tables and likelihoods, and the columns of `per_case` that they fill."""
        stand_ins, likelihoods, columns = self.structure.given_tables(roles)
        return list((self.structure.tables | stand_ins).values()), likelihoods, columns

    def _decoding(self, call: Call) -> Callable[[Inputs, Outputs], Outputs]:
        def weigher() -> Weigher:
            tables, likelihoods, _ = self._tables(call.roles)
            visible = len(self.structure.everything)
            return Weigher(self.structure.sizes, visible, tables + likelihoods)

        return partial(self.decoder.decoded, self._weighers.get(call.roles, weigher))

    def _prepared(
        self, call: Call, snapshot: Snapshot, question: Question, observed: bool
    ) -> Prepared:
        roles = call.roles

        def prepare() -> Prepared:
            tables, likelihoods, columns = self._tables(roles)
            seen = len(self.structure.everything) * observed
            wiring = Wiring(self.graph, self.structure.sizes, tables, likelihoods, seen, columns)
            passing = wiring.passing(*question.make(wiring))
            executable = passing_executable_for(passing, snapshot.backend)
            return Prepared(passing, executable, Ladder(), RecentCache(_MOST_PLANS))

        return self._plans.get((snapshot.backend, observed, roles, question[:2]), prepare)


def _request(snapshot: Snapshot, log: bool) -> Request:
    recorded = snapshot.differentiable and snapshot.backend == "einsum"
    return Request(DOUBLE, log, False, recorded)
