"""Why an attempt ended, from its exit and from any order that it was given."""

import re
from dataclasses import replace

from rayfleet_actors.agent.launchers.launcher import Exit, Job
from rayfleet_actors.agent.records import Ending
from rayfleet_actors.agent.supervisor.logs import log_size, read_tail

_GPU_FULL = re.compile(
    rb"CUDA (?:error: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    rb"|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor"
    rb"|cupy\.cuda\.memory\.OutOfMemoryError|cudaMalloc failed: out of memory"
)
_TAIL_BYTES = 16 * 1024


def came_after(end: Exit, ordered: Ending) -> bool:
    """Whether an order caused an end. It may have ended by itself, while no agent was there to see it."""
    return end.at is None or end.at >= ordered.ordered_at


def explain(end: Exit, ordered: Ending | None, job: Job, folder: str) -> Exit:
    if ordered and came_after(end, ordered):
        return replace(end, outcome=ordered.outcome, reason=ordered.reason)
    failed_on_a_card = end.outcome == "exited" and end.code and job.launch.slices
    if failed_on_a_card and _GPU_FULL.search(read_tail(folder, log_size(folder), _TAIL_BYTES)):
        reason = "it ran out of GPU memory; raise gpu_memory, or set it to auto"
        return replace(end, outcome="gpu_out_of_memory", reason=reason)
    return end
