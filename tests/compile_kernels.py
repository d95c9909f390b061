"""Compile what some calls would launch, for each card named, and describe each kernel in JSON.

A program of its own, because a process that interprets Triton cannot compile it.
"""

import json
import re
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import triton
from device_checks import chain
from oracles import random_bayesian
from triton.backends.compiler import GPUTarget

import torchbp as tb
from torchbp.backends import choice
from torchbp.backends.triton import launching, unrolled
from torchbp.backends.triton.circuit import Circuit
from torchbp.inference import evaluation, exact

CARD = torch.device("cuda")
# Each stands as the number of a device too, since Triton keeps its kernels by device.
compiled = {int(capability): {} for capability in sys.argv[1:]}


def compile_instead(kernel, grid, device, *arguments, **options):
    """Through Triton's own handling of arguments, which stops short of the launch."""
    for capability, kernels in compiled.items():
        triton.runtime.driver.set_active(driver_for(capability))
        binary = kernel.warmup(*arguments, grid=grid, **launching.OPTIONS, **options)
        if binary.hash not in kernels:
            lanes = arguments[-2] if binary.name == "run_tasks" else arguments[-1]
            kernels[binary.hash] = described(binary, kernel.src) | {"lanes": lanes}


def driver_for(capability):
    return SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=partial(GPUTarget, "cuda", capability, 32),
    )


def described(binary, source):
    code = binary.asm["ttgir"]
    layouts = dict(re.findall(r"^(#\w+) = #ttg.blocked<.*?threadsPerWarp = (\[.*?\])", code, re.M))
    loads = re.findall(r"tt\.load .*: tensor<\d+x\d+x!tt.ptr<f\d+>, (#\w+)>", code)
    return {
        "name": binary.name,
        "cubin": len(binary.asm["cubin"]),
        "shared_bytes": binary.metadata.shared,
        "threads_of_loads": sorted({layouts[name] for name in loads}),
        "products": len(re.findall(r"\b(?:fma|mul)(?:\.rn)?\.f(?:32|64)", binary.asm["ptx"])),
        "products_in_source": len(re.findall(r" \* v|fma|safe_quotient", source)),
    }


def table_driven():
    program = launching.Program(Circuit(), torch.device("cpu"))
    program.launches = lambda height, crews: [(0, 1, 1)]
    for dtype, parts in (torch.float32, 1), (torch.float64, 1), (torch.float64, 2):
        for cases in 1, 1000:
            tiles, shared = launching.tiling(cases, cases, CARD), torch.ones(8, parts, dtype=dtype)
            launching.Workspace(cases, 1, tiles, shared, sure=True).run(program)


def unrolled_kernels():
    """Between them, these calls use every operation that a plan's circuit can have."""
    launching.launch = lambda *arguments, **options: None
    unrolled.FEWEST_CASES = 1
    unrolled._INTERPRETED_LANES = launching.THREADS

    def run(self, shared, matrices, outputs, guarded, run=unrolled.Unrolled.run):
        run(self, shared, matrices, outputs, guarded)
        outputs.sure.fill_(True), outputs.log_total.zero_(), outputs.marginals.zero_()

    unrolled.Unrolled.run = run
    net = random_bayesian(np.random.default_rng(0), 20, most_parents=1)
    tb.CliqueTreeBP(net, backend="triton").marginals(torch.zeros(200, 20, dtype=torch.int64))
    net, cases = chain(2), torch.zeros(200, 2, dtype=torch.int8)
    net.tables["v0"].requires_grad_()
    engine, logs = tb.CliqueTreeBP(net, backend="triton"), torch.zeros(200, 4, dtype=torch.float64)
    engine.marginals(cases, log=True, log_likelihoods=logs.requires_grad_()).flat.sum().backward()
    engine.mpe(cases)
    exact.Evaluation = lambda job, _: evaluation.Evaluation(job.cutting({0}))
    engine.sample(1, cases)


choice._obstacle = lambda backend, device: None
launching._processors = lambda device: 132
launching.launch = unrolled.launch = compile_instead
table_driven()
unrolled_kernels()
print(json.dumps({capability: list(found.values()) for capability, found in compiled.items()}))
