"""Each feature as a call, through each interface that offers it."""

import contextlib
import io
import os
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet
import torch

import torchbp as tb
from torchbp.cli import main

Call = Callable[[], object]

INTERFACES = ("tensor", "dict", "frame", "layer", "command")
_SWEEPS = 10


class Bench:
    """A network, with engines that live as long as a user's would."""

    def __init__(self, network: tb.BayesianNetwork, dtype: torch.dtype, folder: Path) -> None:
        self.network, self.dtype, self.folder = network, dtype, folder
        self.engine = tb.CliqueTreeBP(network, dtype=dtype)
        self.loopy = tb.LoopyBP(network, dtype=dtype, max_iter=_SWEEPS, tol=0)
        self.layer = tb.nn.BeliefLayer(network, dtype=dtype)
        self.loopy_layer = tb.nn.BeliefLayer(
            network, engine=tb.LoopyBP, dtype=dtype, max_iter=_SWEEPS, tol=0
        )

    @cached_property
    def model_file(self) -> str:
        tb.save(self.network, path := str(self.folder / "model.bif"))
        return path

    def calls(self, interface: str, cases: torch.Tensor) -> dict[str, Call]:
        if interface == "command":
            return self._commands(cases)
        if interface == "layer":
            return self._layer_calls(cases)
        network, engine, evidence = self.network, self.engine, self._evidence(interface, cases)
        return {
            "marginals": partial(engine.marginals, evidence),
            "one marginal": partial(engine.marginals, evidence, network.variables[:1]),
            "log evidence": partial(engine.log_evidence, evidence),
            "joint": partial(engine.joint, self._ends, evidence),
            "mpe": partial(engine.mpe, evidence),
            "sample": partial(engine.sample, 1, evidence),
            "loopy": partial(self.loopy.marginals, evidence),
            "em": partial(
                tb.fit, network, evidence, max_iter=1, tol=0, dtype=self.dtype, restarts=0
            ),
        }

    def setup_calls(self) -> dict[str, dict[str, Call]]:
        """What takes no cases, by interface."""
        return {
            "tensor": {
                "load": partial(tb.load, self.model_file),
                "plan": lambda: tb.CliqueTreeBP(self.network, dtype=self.dtype).explain(),
            },
            "command": {"plan": partial(_command, "info", self.model_file)},
        }

    @property
    def _ends(self) -> list[str]:
        return [self.network.variables[0], self.network.variables[-1]]

    def _layer_calls(self, cases: torch.Tensor) -> dict[str, Call]:
        layer, no_grad = self.layer, torch.no_grad()
        return {
            "marginals": partial(no_grad(layer), cases),
            "one marginal": partial(no_grad(layer), cases, self.network.variables[:1]),
            "log evidence": partial(no_grad(layer.log_evidence), cases),
            "joint": partial(no_grad(layer.joint), self._ends, cases),
            "mpe": partial(layer.mpe, cases),
            "loopy": partial(no_grad(self.loopy_layer), cases),
            "training step": lambda: layer(cases).flat.square().sum().backward(),
        }

    def _commands(self, cases: torch.Tensor) -> dict[str, Call]:
        """They run in this process, so they load and plan but do not import."""
        source, result = str(self.folder / "in.parquet"), str(self.folder / "out.parquet")
        pyarrow.parquet.write_table(self._table(cases), source)
        given = self.model_file, "--cases", source
        common = *given, "-o", result, "--dtype", str(self.dtype).removeprefix("torch.")
        query = partial(_command, "query", *common)
        fitted = str(self.folder / "fitted.bif")
        return {
            "marginals": query,
            "one marginal": partial(query, "--targets", self.network.variables[0]),
            "mpe": partial(_command, "mpe", *common),
            "sample": partial(_command, "sample", *common),
            "loopy": partial(query, *f"--engine loopy --max-iter {_SWEEPS} --tol 0".split()),
            "em": partial(
                _command, "fit", *given, "-o", fitted, "--max-iter=1", "--tol=0", "--restarts=0"
            ),
        }

    def _evidence(self, interface: str, cases: torch.Tensor) -> Any:
        if interface == "tensor":
            return cases
        if interface == "frame":
            return self._table(cases).to_pandas()
        columns = self._table(cases).to_pydict()
        if len(cases) > 1:
            return columns
        return {name: label for name, (label,) in columns.items() if label is not None}

    def _table(self, cases: torch.Tensor) -> pa.Table:
        columns = zip(self.network.states.items(), cases.T.contiguous().numpy(), strict=True)
        return pa.table(
            {
                name: pa.array(labels).take(pa.array(column, mask=column < 0))
                for (name, labels), column in columns
            }
        )


def _command(*arguments: str) -> None:
    with (
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(io.StringIO()) as log,
    ):
        if main(list(arguments)):
            raise SystemExit(f"torchbp {' '.join(arguments)} fails: {log.getvalue()}")
