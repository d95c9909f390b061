"""Hard models: answering each case through a plan that cuts some variables out of the graph."""

import torch

from torchbp.inference.cuts import Cuts
from torchbp.inference.engine import Answer
from torchbp.inference.evaluation import Evaluation
from torchbp.inference.job import Job
from torchbp.inference.planner import Prepared
from torchbp.inference.slicing import answer_in_slices, has_large_logs, slices_that_fit
from torchbp.plan.narrowing import PossibleStates

# Below this many multiply-adds for each variable, reading tables by lookup costs what it saves.
_LEAST_WORK_PER_VARIABLE = 2_000


def is_dear(job: Job, prepared: Prepared) -> bool:
    dear = prepared.work > _LEAST_WORK_PER_VARIABLE * len(job.sizes)
    return dear and not job.shape.same_evidence


def conditioned_answer(whole: Evaluation) -> Answer:
    job, call, cuts = whole.job, whole.job.call, _cuts_of(whole.job, whole.prepared)
    if whole.fits and not cuts.may_help(job):
        return whole.answer()

    observed, answer = whole.prepared.shape.observed, None
    copied = sum([table.values.shape[1] for table in call.given if table.cases is not None])
    length, _ = job.options.chunks(call.rows, sum(job.sizes) + copied)
    for start in range(0, call.rows, length):
        cases = torch.arange(start, min(start + length, call.rows), device="cpu")
        indices = call.checked_indices(start, start + len(cases))
        if observed != job.shape.observed:
            indices = call.in_model_order(indices)
        chunk = job._replace(call=call.taken(cases, indices, observed))
        possible = PossibleStates(cuts.constraints(job), indices.numpy(force=True), observed)
        fitting = cuts
        if not whole.fits:
            cut = Evaluation(chunk.cutting(possible.always) if possible.always else chunk)
            fitting = _cuts_of(job, slices_that_fit(cut))
        for rows, prepared in fitting.groups(chunk, possible):
            part = answer_in_slices(chunk, prepared, possible, rows, fitting.large_logs)
            flat, log_total, *_ = part
            if len(rows) == call.rows:
                answer = part
                break
            if answer is None:
                flats = flat.new_empty(call.rows, flat.shape[1])
                answer = Answer(flats, log_total.new_empty(call.rows))
            answer.flat[cases[rows]], answer.log_total[cases[rows]] = flat, log_total
        assert answer is not None
        fitting.large_logs = has_large_logs(answer.log_total[cases])
    assert answer is not None
    return answer


def _cuts_of(job: Job, prepared: Prepared) -> Cuts:
    # The same seed must give the same samples, whatever came before.
    if job.shape.task == "draw":
        return Cuts(job, prepared)
    return job.planner.cuts.get(prepared.shape, lambda: Cuts(job, prepared))
