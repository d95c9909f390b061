"""The most probable explanation beside all marginals, and forward sampling beside pgmpy."""

from importlib.util import find_spec

import torch

import torchbp as tb
from benchmarks.timing import agree, best_seconds, fastest
from benchmarks.workloads import draw_cases

_MULTIPLY_ADDS_A_CALL = 2 * 10**9
_PEER_SAMPLES = 20_000


def mpe_against_marginals(network: tb.BayesianNetwork, device: torch.device, most: int) -> float:
    """How many times as long `mpe` takes."""
    engine = tb.CliqueTreeBP(network, **fastest(device))
    count = max(64, min(most, _MULTIPLY_ADDS_A_CALL // engine.explain(64).multiply_adds))
    cases = draw_cases(network, count).to(device)
    found = engine.mpe(cases)
    if not torch.allclose(engine.log_evidence(found.indices[:8]), found.log_prob[:8], atol=1e-4):
        raise SystemExit("An explanation does not have its score.")
    mpe, marginals = (
        best_seconds(lambda q=q: q(cases), device) for q in (engine.mpe, engine.marginals)
    )
    return mpe / marginals


def sampling(
    network: tb.BayesianNetwork, device: torch.device, count: int, peers: bool
) -> dict[str, float]:
    engine = tb.CliqueTreeBP(network, **fastest(device))
    columns = zip(engine.sample(count).T, network.states.values(), strict=True)
    shares = torch.cat(
        [column.bincount(minlength=len(states)) / count for column, states in columns]
    )
    if not agree(shares[None], engine.marginals().flat[None].cpu(), 3 / count**0.5):
        raise SystemExit("The samples do not have the network's marginals.")
    rate = count / best_seconds(lambda: engine.sample(count), device)
    figures = {"forward samples a second": rate}
    if peers and find_spec("pgmpy"):
        from pgmpy.sampling import BayesianModelSampling

        sampler = BayesianModelSampling(tb.to_pgmpy(network))
        seconds = best_seconds(
            lambda: sampler.forward_sample(_PEER_SAMPLES, show_progress=False), device, 2
        )
        figures["times pgmpy's forward_sample"] = rate * seconds / _PEER_SAMPLES
    return figures
