"""Lowering the transposed stencils of `torchbp.plan.reversal`."""

import numpy as np

from torchbp.backends.triton.admission import Admitted
from torchbp.backends.triton.circuit import (
    ZERO,
    Cells,
    Circuit,
    Op,
    constant,
    joined,
    region,
    scattered,
)
from torchbp.backends.triton.stencils import Batch, PassingCircuits, stages
from torchbp.backends.triton.steps import Held, held, seeded, total_of
from torchbp.plan.passing import Passing
from torchbp.plan.reversal import Wanted, reverse
from torchbp.plan.stencils import Passes, Use
from torchbp.plan.steps import Deliver, Operand, Seed


class ReversalCircuits(PassingCircuits):
    """More lasting cells follow: the seeds, and the derivatives of the state and the weights."""

    def __init__(self, passing: Passing, wanted: Wanted) -> None:
        super().__init__(passing, two_states=True)
        self._wanted = wanted
        (*_, self._setup, self._sweep, self._report), self.legs = reverse(passing, wanted)
        lengths = [
            1 + passing.marginal_columns * wanted.of_marginals,
            passing.state_columns,
            len(self._shared_tables.weights) * wanted.shared,
            passing.per_case_columns * wanted.per_case,
        ]
        *starts, self.lasting = np.cumsum([self.lasting, *lengths]).tolist()
        self._seeds, self._of_state, self._of_shared, self._of_own = starts

    def undo_report(self, log: bool) -> Circuit:
        """Reads the seeds, and starts every derivative at zero."""
        circuit = Circuit(self.lasting)
        seeds = region(self._seeds, self._of_state - self._seeds)
        derivatives = region(self._of_state, self.lasting - self._of_state)
        circuit.read(Op.READ, len(seeds), seeds)
        circuit.copy(ZERO.repeated(len(derivatives)), derivatives)
        self._go_back(
            circuit, self._report, self._passing.report, range(len(self._report.count)), log
        )
        return circuit

    def undo_sweep(self, batches: range) -> Circuit:
        circuit = Circuit(self.lasting)
        self._go_back(circuit, self._sweep, self._passing.sweep, batches)
        return circuit

    def undo_setup(self) -> Circuit:
        """Writes the derivatives of `per_case` and the first messages, and collects the shared."""
        circuit, passing, wanted = Circuit(self.lasting), self._passing, self._wanted
        self._go_back(circuit, self._setup, passing.setup, range(len(self._setup.count)))
        own = ZERO.repeated(passing.per_case_columns)
        if wanted.per_case:
            own = _of_columns(circuit, self._case_tables, self._of_own, len(own))
        shared = joined([])
        if wanted.shared:
            shared = _of_columns(circuit, self._shared_tables, self._of_shared, self.common.columns)
        circuit.fence()
        messages = region(self._of_state, passing.message_columns * wanted.messages)
        circuit.report(Op.WRITE, joined([own, messages]))
        circuit.report(Op.COLLECT, shared)
        return circuit

    def _go_back(
        self, circuit: Circuit, passes: Passes, forward: Passes, numbers: range, log: bool = False
    ) -> None:
        """`forward` has the derivatives' addresses, where `passes` may point to the later state."""
        circuit.fence()
        for batches in stages(passes, numbers[::-1]):
            targets, sources = [np.zeros(0, np.int64)], []
            for batch in batches:
                ports = forward.addresses[batch.span].reshape(batch.addresses.shape)
                operands: dict[Operand, Held] = {}
                for step in batch.stencil.plan.steps:
                    if isinstance(step, Deliver):
                        targets.append(self._derivatives(batch, step, ports).at)
                        sources.append(operands[step.source].entries)
                    elif isinstance(step, Seed):
                        assert step.source is not None
                        given, source = self._derivatives(batch, step, ports), operands[step.source]
                        operands[step.result] = _seed(circuit, batch, step, source, given, log)
                    else:
                        operands[step[0]] = self._compute(circuit, batch, step, operands, 0)
            # Stencils that share a table or a message deliver to one address.
            addresses, sums = circuit.summed_by(np.concatenate(targets), joined(sources))
            circuit.fence()
            circuit.copy(circuit.each(Op.ADD, Cells(addresses), sums), Cells(addresses))
            circuit.fence()

    def _derivatives(self, batch: Batch, step: Seed | Deliver, ports: np.ndarray) -> Cells:
        """`[places * entries]`: those with respect to a port, or at port 0 to the log total."""
        (use, _, stride), addresses = batch.stencil.ports[step.start], ports[step.start]
        if isinstance(step, Seed) and not step.start:
            firsts = self._seeds + addresses
        elif use in (Use.TABLE, Use.CASE_TABLE):
            first = self._of_shared if use == Use.TABLE else self._of_own
            firsts = first + self._tables(use).first_of(addresses)
        else:
            firsts = addresses + (self._seeds + 1 if use == Use.REPORT else self._of_state)
        return Cells(firsts).spread(step.entries * stride)


def _seed(
    circuit: Circuit, batch: Batch, step: Seed, source: Held, given: Cells, log: bool
) -> Held:
    use = batch.stencil.ports[step.start].use
    if use == Use.SEND:
        # A share of the derivative stays with the old message, wherever that was mixed in.
        damped = circuit.each(Op.SUM, given, constant("damping"))
        kept = circuit.each(Op.GATE, damped, source.entries)
        given, old = circuit.each(Op.SUBTRACT, given, kept), given
        circuit.copy(kept, Cells(old.at, given.ready))
    if step.start:
        given = seeded(circuit, source, given, log and use == Use.REPORT)
    elif batch.stencil.sign < 0:
        given = circuit.each(Op.SUBTRACT, ZERO, given)
    totals = total_of(circuit, source).repeated(source.size)
    return held(circuit.each(Op.DIVIDE, given, totals), source.size)


def _of_columns(circuit: Circuit, tables: Admitted, first: int, columns: int) -> Cells:
    """From the derivatives of the weights, which begin at `first`, those of the input's columns."""
    logs, of_weights = tables.logs.repeat(tables.sizes), region(first, len(tables.weights))
    of_logs = circuit.each(Op.SUM, of_weights[logs], tables.weights[logs])
    divisors = tables.divisors.repeated(tables.sizes)[~logs]
    found = joined([of_logs, circuit.each(Op.DIVIDE, of_weights[~logs], divisors)])
    places = tables.columns()
    return scattered(found, np.concatenate([places[logs], places[~logs]]), columns)
