"""All marginals of one network: each backend in batches, one case at a time, and each peer."""

from typing import Any

import torch

import torchbp as tb
from benchmarks.peers import installed_peers, time_peer
from benchmarks.timing import agree, backends_on, best_seconds, fastest
from benchmarks.workloads import draw_cases, normalised, observations

_TOLERANCE = 1e-5
# bayesian-cpp holds float32 logs.
_PEER_TOLERANCE = 1e-3
_MOST_CELLS = 40_000_000


def measure(
    network: tb.BayesianNetwork, device: torch.device, most_cases: int, seconds: float, peers: bool
) -> dict[str, Any]:
    """Cases per second. A peer with wrong answers is set apart, and counts for nothing."""
    cases = draw_cases(network, max(64, min(most_cases, _MOST_CELLS // len(network.variables))))
    exact = tb.CliqueTreeBP(network, backend="einsum", dtype=torch.float64, device="cpu")
    expected = exact.marginals(cases[:3]).flat
    result: dict[str, Any] = {"backends": {}, "batch": {}, "peers": {}, "wrong_peers": {}}

    for backend in backends_on(device):
        engine = tb.CliqueTreeBP(network, backend=backend, dtype=torch.float32, device=device)
        batch, rate = _throughput(engine, cases.to(device), expected, seconds)
        result["batch"][backend], result["backends"][backend] = batch, rate

    numbered = observations(cases[:1000])
    result["one_case"] = _one_at_a_time(network, device, numbered, expected, seconds)
    families = [
        ([network.position(parent) for parent in network.parents[name]], normalised(network, name))
        for name in network.variables
    ]
    for name, build in installed_peers(torch.get_num_threads()) if peers else ():
        peer = time_peer(build, families, numbered, seconds)
        right = peer is None or agree(peer.marginals, expected, _PEER_TOLERANCE)
        result["peers" if right else "wrong_peers"][name] = peer and peer.cases_per_second
    return result | _ratios(result)


def _ratios(result: dict[str, Any]) -> dict[str, Any]:
    peers = {name: rate for name, rate in result["peers"].items() if rate}
    pyagrum = [rate for name, rate in peers.items() if name.startswith("pyAgrum")]
    return {
        "best_peer": max(peers, key=peers.__getitem__, default=None),
        "ratio": max(result["backends"].values()) / max(peers.values()) if peers else None,
        "one_case_ratio": result["one_case"] / max(pyagrum) if pyagrum else None,
    }


def _throughput(
    engine: tb.CliqueTreeBP, cases: torch.Tensor, expected: torch.Tensor, seconds: float
) -> tuple[int, float]:
    """The batch grows until a call takes about a third of `seconds`, or holds all the cases."""
    count = 4 if engine.backend == "einsum" else 256
    while True:
        batch = cases[: (count := min(count, len(cases)))]
        if not agree(engine.marginals(batch).flat, expected, _TOLERANCE):
            raise SystemExit(f"The {engine.backend} backend gives a wrong answer.")
        elapsed = best_seconds(lambda batch=batch: engine.marginals(batch), engine.device)
        if elapsed > seconds / 6 or count == len(cases):
            return count, count / elapsed
        count *= min(64, max(2, int(seconds / 3 / elapsed)))


def _one_at_a_time(
    network: tb.BayesianNetwork,
    device: torch.device,
    numbered: list[dict[int, int]],
    expected: torch.Tensor,
    seconds: float,
) -> float:
    engine = tb.CliqueTreeBP(network, dtype=torch.float32, **fastest(device))
    names = network.variables
    cases = [{names[v]: network.states[names[v]][s] for v, s in case.items()} for case in numbered]
    if not agree(engine.marginals(cases[0]).flat[None], expected, _TOLERANCE):
        raise SystemExit("A single case gets a wrong answer.")
    once = best_seconds(lambda: engine.marginals(cases[0]), device, repeats=1)
    cases = cases[: max(1, int(seconds / 3 / once))]
    return len(cases) / best_seconds(lambda: [engine.marginals(case) for case in cases], device)
