"""Fit one network to cases that are spread over several processes.

torchrun --nproc-per-node 2 examples/fit_on_ranks.py
"""

from pathlib import Path

import torch.distributed as dist

import torchbp as tb

HERE = Path(__file__).parent


def fit_shard() -> tb.FitResult:
    net = tb.load(HERE / "espresso.bif")
    cases = tb.load_evidence(HERE / "cases.csv", net, ignore=["id"])
    shard = cases[dist.get_rank() :: dist.get_world_size()]
    return tb.fit(net, shard, prior=1)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    result = fit_shard()
    if dist.get_rank() == 0:
        print(f"log-likelihood {result.log_likelihoods[-1]:.2f}")
    dist.destroy_process_group()
