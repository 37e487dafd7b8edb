"""Why an attempt ended, from its exit and from any order that it was given."""

import re
import time
from contextlib import suppress
from dataclasses import replace

from rayfleet.errors import NewerFormat
from rayfleet.specs.units import format_mib
from rayfleet_actors.agent.launchers.launcher import Exit, Job
from rayfleet_actors.agent.limiter.card_ids import crash_on_a_uuid
from rayfleet_actors.agent.limiter.ledger import Reading, Refusal
from rayfleet_actors.agent.limiter.preload import ledger_of
from rayfleet_actors.agent.records import Ending
from rayfleet_actors.agent.supervisor.logs import log_size, read_tail

_GPU_FULL = re.compile(
    rb"CUDA (?:error: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    rb"|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor"
    rb"|cupy\.cuda\.memory\.OutOfMemoryError|cudaMalloc failed: out of memory"
    rb"|OutOfMemoryError: Allocation on device"  # PyTorch's cudaMallocAsync allocator, as at its cap
)
_TAIL_BYTES = 16 * 1024
_FIX = "raise gpu_memory, or set it to auto"
# A program that outlives a refusal by this long has made do, as cuDNN does with a smaller workspace.
DYING_SECONDS = 30.0


def came_after(end: Exit, ordered: Ending) -> bool:
    """Whether an order caused an end. It may have ended by itself, while no agent was there to see it."""
    return end.at is None or end.at >= ordered.ordered_at


def explain(end: Exit, ordered: Ending | None, job: Job, folder: str) -> Exit:
    if ordered and came_after(end, ordered):
        return replace(end, outcome=ordered.outcome, reason=ordered.reason)
    if end.outcome == "exited" and end.code and _had_ranks_on_one_card(job, folder):
        reason = (
            f"exited with code {end.code}, as NCCL refuses two ranks on one card; set ray.share_cards: false"
        )
        return replace(end, reason=reason)
    return _explain_by_its_card(end, job, folder)


def _had_ranks_on_one_card(job: Job, folder: str) -> bool:
    if job.launch.spec.ray is None:
        return False
    return b"Duplicate GPU detected" in read_tail(folder, log_size(folder), _TAIL_BYTES)


def _explain_by_its_card(end: Exit, job: Job, folder: str) -> Exit:
    failed_on_a_card = end.outcome == "exited" and end.code and job.launch.slices
    if not failed_on_a_card:
        return end
    complains = bool(_GPU_FULL.search(read_tail(folder, log_size(folder), _TAIL_BYTES)))
    if reading := _last_reading(job):
        if refusal := _fatal_refusal(reading, end.at or time.time(), complains):
            reason = _describe(refusal, job)
            return replace(end, outcome="gpu_out_of_memory", reason=reason, wanted_mib=refusal.needed_mib)
        if reading.strays:  # no larger slice would help
            reason = (
                f"exited with code {end.code}, and was refused memory on a card that it was not given; "
                "ask for it with gpu_memory or gpus, and leave CUDA_VISIBLE_DEVICES as it is set"
            )
            return replace(end, reason=reason)
    if complains:
        return replace(end, outcome="gpu_out_of_memory", reason=f"it ran out of GPU memory; {_FIX}")
    if cause := crash_on_a_uuid(job, folder):
        return replace(end, reason=f"exited with code {end.code}, as {cause}")
    return end


def _last_reading(job: Job) -> Reading | None:
    with suppress(OSError, NewerFormat):
        if ledger := ledger_of(job):
            return ledger.read()
    return None


def _fatal_refusal(reading: Reading, ended_at: float, complains: bool) -> Refusal | None:
    """Choose the refusal that a failure is put down to. `complains` is whether its log tells of one."""
    fatal = [
        refusal
        for refusal in reading.refusals
        if not refusal.overcome and (complains or ended_at - refusal.at <= DYING_SECONDS)
    ]
    return max(fatal, key=lambda refusal: refusal.needed_mib, default=None)


def _describe(refusal: Refusal, job: Job) -> str:
    pieces = {piece["uuid"]: piece for piece in job.launch.slices}
    piece = pieces.get(refusal.card, job.launch.slices[0])  # the action can write to its ledger
    needed = format_mib(refusal.needed_mib)
    return (
        f"it was refused {format_mib(refusal.asked_mib)} of GPU memory on card {piece['index']}, "
        f"as that would have made {needed} in a slice of {format_mib(piece['memory_mib'])}; {_FIX}"
    )
