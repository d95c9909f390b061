"""Lowering message passing on a cluster graph to stacked plans."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torchbp.graphs.clusters import Clusters
from torchbp.graphs.ragged import Ragged, count_within
from torchbp.graphs.schedules import Schedule
from torchbp.plan.query import Table
from torchbp.plan.stencils import Passes, Ports, Units, Use, ports


class Planes(NamedTuple):
    """Vectors of one size lie side by side, entry by entry, so a stack of them is contiguous."""

    address: np.ndarray
    stride: np.ndarray
    size: np.ndarray

    def entries(self) -> np.ndarray:
        """The place of every entry, one vector after another."""
        steps = count_within(self.size) * np.repeat(self.stride, self.size)
        return np.repeat(self.address, self.size) + steps

    def uniform(self) -> np.ndarray:
        """Planes from address 0 in which each vector is uniform."""
        values = np.empty(self.size.sum())
        values[self.entries()] = np.repeat(1 / self.size, self.size)
        return values


class TableSpans(NamedTuple):
    """Where each table lies in one input. A tied table is listed once for each use."""

    starts: np.ndarray
    sizes: np.ndarray
    logs: np.ndarray


class Readout(NamedTuple):
    """What to report, in this order."""

    clusters: np.ndarray  # For each posterior, the cluster that gives it.
    targets: Ragged
    edges: bool = False  # Whether every sepset's belief follows, and then every message.
    maximises: bool = False  # Whether messages and beliefs are those of max-product.


@dataclass(frozen=True, slots=True)
class Passing:
    """Set up each case's evidence, run sweeps, then report, with the Bethe estimate of the total.

    That estimate is the product of the clusters' totals over that of the edges' totals.
    """

    setup: Passes
    sweep: Passes
    report: Passes
    maximises: bool
    overlapping: bool  # Whether a stage of the sweep reads messages that it also writes.
    messages: Planes  # They begin the state.
    shared_tables: TableSpans
    case_tables: TableSpans  # With the likelihoods.
    message_columns: int
    state_columns: int
    index_columns: int
    per_case_columns: int
    marginal_columns: int


class Wiring:
    """A cluster graph with its tables and evidence, before any schedule or question."""

    def __init__(
        self,
        graph: Clusters,
        sizes: Sequence[int],
        tables: Sequence[Table],
        likelihoods: Sequence[Table],
        observed: int,
        per_case_columns: int,
    ) -> None:
        """The first `observed` variables are the columns of `indices`."""
        self.graph, self._sizes = graph, np.array(sizes, np.int64)
        self._tables, self._likelihoods = _table_ports(tables), _table_ports(likelihoods)
        self._observed = np.arange(observed)
        self._per_case_columns = per_case_columns
        self._sepsets = graph.sepsets.take(np.arange(2 * len(graph.edges)) // 2)
        self._seen = np.union1d(self._observed, self._likelihoods.variables.values)

        # A message's place follows its turn among its sender's, so that stacks write in a row.
        by_sender = np.argsort(graph.senders, kind="stable")
        degrees = np.bincount(graph.senders, minlength=len(graph.scopes))
        turns = np.repeat(degrees * len(by_sender), degrees) + count_within(degrees)
        order = by_sender[np.argsort(turns, kind="stable")]
        self.messages = _planes(self._entries(self._sepsets), order, 0)
        start = int(self.messages.size.sum())
        self._evidence = _planes(self._sizes[self._seen], np.arange(len(self._seen)), start)

    @cached_property
    def homes(self) -> np.ndarray:
        """For each variable, the smallest cluster that holds it, where its evidence enters."""
        scopes = self.graph.scopes
        entries = scopes.looked_up(self._sizes).products()[scopes.owners]
        # Among equals the last wins: in a Bethe graph, the variable's own cluster.
        smallest_last = np.argsort(-entries, kind="stable")
        last = np.zeros(len(self._sizes), np.int64)
        np.maximum.at(last, scopes.values[smallest_last], np.arange(len(entries)))
        return scopes.owners[smallest_last[last]]

    def passing(self, schedule: Schedule, readout: Readout) -> Passing:
        graph, (messages, stages) = self.graph, schedule
        sending = stages * len(graph.scopes) + graph.senders[messages]
        receiving = stages * len(graph.scopes) + graph.receivers[messages]
        report, columns = self._report(readout)
        setup, sweep = self._setup(), self._sweep(messages, sending)
        if readout.maximises:
            setup, sweep, report = setup.maximising(), sweep.maximising(), report.maximising()
        return Passing(
            setup,
            sweep,
            report,
            maximises=readout.maximises,
            overlapping=bool(np.isin(receiving, sending).any()),
            messages=self.messages,
            shared_tables=self._spans(Use.TABLE, Use.LOG_TABLE),
            case_tables=self._spans(Use.CASE_TABLE, Use.CASE_LOG_TABLE),
            message_columns=int(self.messages.size.sum()),
            state_columns=int(self.messages.size.sum() + self._evidence.size.sum()),
            index_columns=len(self._observed),
            per_case_columns=self._per_case_columns,
            marginal_columns=columns,
        )

    def _spans(self, of_weights: Use, of_logs: Use) -> TableSpans:
        parts = [
            (p.use, p.address, self._entries(p.variables))
            for p in (self._tables, self._likelihoods)
        ]
        uses, starts, sizes = map(np.concatenate, zip(*parts, strict=True))
        chosen = (uses == of_weights) | (uses == of_logs)
        return TableSpans(starts[chosen], sizes[chosen], uses[chosen] == of_logs)

    def _entries(self, scopes: Ragged) -> np.ndarray:
        return scopes.looked_up(self._sizes).products().astype(np.int64)

    def _message_ports(
        self, unit: np.ndarray, use: np.ndarray | Use, messages: np.ndarray
    ) -> Ports:
        address, stride, _ = self.messages
        return ports(unit, use, self._sepsets.take(messages), address[messages], stride[messages])

    def _evidence_ports(self, unit: np.ndarray, use: Use) -> Ports:
        return ports(unit, use, Ragged.singles(self._seen), *self._evidence[:2])

    def _local_ports(self) -> list[Ports]:
        evidence = self._evidence_ports(self.homes[self._seen], Use.RECEIVE)
        return [self._tables._replace(unit=self.graph.homes), evidence]

    def _setup(self) -> Passes:
        """Each variable's observation and likelihoods become one vector of the state."""
        seen, observed = self._seen, self._observed
        parts = [
            ports(seen.searchsorted(observed), Use.INDEX, Ragged.singles(observed), observed),
            self._likelihoods._replace(unit=seen.searchsorted(self._likelihoods.variables.values)),
            self._evidence_ports(np.arange(len(seen)), Use.SET),
        ]
        return Units(self._sizes, Ragged.singles(seen), parts).stack_all(np.ones_like(seen))

    def _sweep(self, messages: np.ndarray, sending: np.ndarray) -> Passes:
        """`sending` numbers the visit, a stage and a cluster, that sends each of `messages`."""
        graph = self.graph
        # Each message has two ports at its sender: the one that receives its reverse, then itself.
        sent, is_send = np.divmod(np.arange(4 * len(graph.edges)), 2)
        use = np.where(is_send, Use.SEND, Use.RECEIVE)
        pairs = self._message_ports(graph.senders[sent], use, sent ^ (1 - is_send))
        units = Units(self._sizes, graph.scopes, [pairs, *self._local_ports()])

        visits, visit_of = np.unique(sending, return_inverse=True)
        stages, clusters = np.divmod(visits, max(len(graph.scopes), 1))
        offered = units.ports_of.take(clusters)
        turn = np.empty_like(units.unit)
        turn[units.ports_of.values] = count_within(units.ports_of.lengths)
        used = units.use[offered.values] != Use.SEND
        used[offered.starts[visit_of] + turn[2 * messages + 1]] = True
        lengths = np.bincount(offered.owners[used], minlength=len(visits))
        visited = Ragged(offered.values[used], lengths)
        return units.stack(clusters, visited, stages, signs=np.zeros_like(stages))

    def _report(self, readout: Readout) -> tuple[Passes, int]:
        """The units are the clusters, the edges and, if they are reported, the messages."""
        graph = self.graph
        clusters, edges = len(graph.scopes), len(graph.edges)
        messages = np.arange(2 * edges)
        scopes, signs = [graph.scopes, graph.sepsets], [np.full(clusters, 1), np.full(edges, -1)]
        parts = [
            self._message_ports(graph.receivers, Use.RECEIVE, messages),
            self._message_ports(clusters + messages // 2, Use.RECEIVE, messages),
            *self._local_ports(),
        ]
        reporters, targets = readout.clusters, readout.targets
        if readout.edges:
            scopes.append(self._sepsets)
            signs.append(np.zeros_like(messages))
            parts.append(self._message_ports(clusters + edges + messages, Use.RECEIVE, messages))
            reporters = np.concatenate([reporters, clusters + np.arange(3 * edges)])
            targets = Ragged.joined([targets, graph.sepsets, self._sepsets])
        widths = self._entries(targets)
        parts.append(ports(reporters, Use.REPORT, targets, np.cumsum(widths) - widths))
        units = Units(self._sizes, Ragged.joined(scopes), parts)
        return units.stack_all(np.concatenate(signs)), int(widths.sum())


def _table_ports(tables: Sequence[Table]) -> Ports:
    starts = np.array([table.start for table in tables], np.int64)
    uses = np.array([2 * table.batched + table.log for table in tables], np.int64) + Use.TABLE
    return ports(np.zeros_like(starts), uses, Ragged.of([t.variables for t in tables]), starts)


def _planes(sizes: np.ndarray, order: np.ndarray, start: int) -> Planes:
    """Within each size, the vectors keep the given `order`."""
    order = order[np.argsort(sizes[order], kind="stable")]
    distinct, counts = np.unique(sizes, return_counts=True)
    spans = distinct * counts
    address, stride = np.empty_like(order), np.empty_like(order)
    address[order] = start + np.repeat(np.cumsum(spans) - spans, counts) + count_within(counts)
    stride[order] = np.repeat(counts, counts)
    return Planes(address, stride, sizes)
