"""What the head and each worker offer to Ray. Left to itself, each would offer its whole machine."""

import math

from rayfleet.specs.action import ActionSpec
from rayfleet.specs.units import MIB

_USUAL_MIB_A_CPU = 4096
_STORE_SHARE = 0.3  # as Ray itself divides a machine's memory
_LEAST_STORE_MIB = 80  # Ray takes no less than 75


def of_head(spec: ActionSpec, cards: int) -> dict[str, int]:
    """Without a CPU here, Ray Data could read nothing once its actors had taken those of the workers."""
    cpus = 1 if spec.cpus is None else math.ceil(spec.cpus)
    return _resources(cpus, cards, spec.memory, spec.shm_size)


def of_worker(cpus: float, has_slice: bool, memory_mib: int | None, shm_size: int | None) -> dict[str, int]:
    """Ray counts whole CPUs, and a task takes one unless it says otherwise."""
    return _resources(math.ceil(cpus), 1 if has_slice else 0, memory_mib, shm_size)


def _resources(cpus: int, gpus: int, memory_mib: int | None, shm_size: int | None) -> dict[str, int]:
    total_mib = memory_mib or _USUAL_MIB_A_CPU * max(1, cpus)
    store_mib = int(total_mib * _STORE_SHARE)
    if shm_size:
        store_mib = min(store_mib, shm_size // 2)  # PyTorch's loaders need shared memory too
    store_mib = max(store_mib, _LEAST_STORE_MIB)
    return {
        "CPU": cpus,
        "GPU": gpus,
        "memory": max(total_mib - store_mib, 1) * MIB,
        "object_store_memory": store_mib * MIB,
    }
