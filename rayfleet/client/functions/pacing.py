"""Decides how many workers to start, and how many calls to send ahead to each."""

import math
from typing import NamedTuple

MOST_AHEAD = 512
_LEAST_HOLD_SECONDS = 0.05
_WORTH_A_WORKER_SECONDS = 1.0  # a backlog that clears sooner than this would be gone before one had started
_WEIGHT_OF_NEWS = 0.2


class Load(NamedTuple):
    queued: int  # calls that no worker has
    busy: int  # workers that have calls
    free: int  # workers that have none, or are still starting
    room: int  # for more, under `max_workers`
    seconds: float | None  # that a call is expected to take


def workers_to_start(load: Load) -> int:
    if load.busy and load.seconds is not None:
        clears_in = load.queued * load.seconds / load.busy
        if clears_in < _WORTH_A_WORKER_SECONDS:
            return 0
    return max(0, min(load.queued - load.free, load.room))


def hold_seconds(round_trip: float) -> float:
    """Give the time after which a worker gives back the calls that wait behind its running one."""
    return max(_LEAST_HOLD_SECONDS, 2 * round_trip)


def calls_at_a_worker(hold: float, seconds: float | None, unfinished: int, workers: int) -> int:
    """Give the most calls that one worker may have: enough to hide the round trip, but only its share."""
    if seconds is None:
        return 1
    ahead = min(MOST_AHEAD, hold / 2 / max(seconds, 1e-6))
    return max(1, min(1 + int(ahead), math.ceil(unfinished / workers)))


def average(seconds: float | None, latest: float) -> float:
    return latest if seconds is None else seconds + _WEIGHT_OF_NEWS * (latest - seconds)
