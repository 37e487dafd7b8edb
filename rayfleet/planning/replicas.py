"""How many replicas a service should have, by the rules of Knative's autoscaler."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rayfleet.specs.service import Autoscaling

STEP_SECONDS = 2  # between one step down and the next
_STALE_SECONDS = 5
_ENOUGH_OF_A_WINDOW = 0.9
_TOLERANCE = 0.1  # of cpu and memory around their target, as in Kubernetes' own autoscaler


class Sample(NamedTuple):
    """The mean load on the whole service over the `seconds` before `at`, in its metric's unit."""

    at: float
    seconds: float
    load: float


@dataclass(frozen=True)
class Scale:
    """A decision, with all that the next one needs to remember."""

    replicas: int
    needed_at: float = -math.inf  # when it last had a use for a replica
    panic_until: float = -math.inf
    shrunk_at: float = -math.inf
    peaks: tuple[tuple[float, int], ...] = ()  # (when, replicas) within scale_down_delay, falling

    @classmethod
    def assumed(cls, replicas: int, settings: Autoscaling, now: float) -> "Scale":
        """Take a size with no history behind it, as after a restart. It stands for one window at least."""
        if replicas == 0:
            return cls(0)
        return cls(replicas, needed_at=now, panic_until=now + settings.window, peaks=((now, replicas),))


def decide(
    settings: Autoscaling, samples: Sequence[Sample], last: Scale, *, ready: int, in_use: bool, now: float
) -> Scale:
    """Decide the next size. `samples` are oldest first; `in_use` says that a replica is needed right now."""
    if samples and now - samples[-1].at <= _STALE_SECONDS:
        wanted, panic_until = _follow_load(settings, samples, last, ready, now)
    else:  # missing data is not a load of zero
        wanted = last.replicas
        panic_until = last.panic_until
    wanted = min(max(wanted, int(in_use)), settings.most)

    peaks = _peaks_within_delay(settings, last, wanted, now)
    wanted = peaks[0][1]

    needed_at = now if in_use else -math.inf
    needed_at = max(needed_at, last.needed_at, _last_loaded_at(samples, settings.window))
    if wanted < last.replicas:
        wanted = _step_down(settings, last, wanted, now - needed_at, now)

    replicas = min(max(wanted, settings.fewest), settings.most)
    shrunk_at = now if replicas < last.replicas else last.shrunk_at
    return Scale(replicas, needed_at, panic_until, shrunk_at, peaks)


def _follow_load(
    settings: Autoscaling, samples: Sequence[Sample], last: Scale, ready: int, now: float
) -> tuple[int, float]:
    """Give the replicas that the load calls for, and the time until which a surge forbids shrinking."""
    load, seen = _mean(samples, settings.window)
    wanted = _replicas_for(load, settings, last.replicas)
    panic_until = last.panic_until
    if settings.follows_requests:
        panic_window = max(1, settings.window * settings.panic_window_percentage / 100)
        recent_load, _ = _mean(samples, panic_window)
        surge = _replicas_for(recent_load, settings, last.replicas)
        if surge * 100 >= max(1, ready) * settings.panic_threshold_percentage:
            panic_until = now + settings.window
        if now < panic_until:
            wanted = max(wanted, surge)
    # The part of the window that went unseen may have been the busy part.
    if now < panic_until or seen < settings.window * _ENOUGH_OF_A_WINDOW:
        wanted = max(wanted, last.replicas)
    return wanted, panic_until


def _peaks_within_delay(
    settings: Autoscaling, last: Scale, wanted: int, now: float
) -> tuple[tuple[float, int], ...]:
    higher = [
        (at, count) for at, count in last.peaks if count > wanted and now - at < settings.scale_down_delay
    ]
    return (*higher, (now, wanted))


def _step_down(settings: Autoscaling, last: Scale, wanted: int, unused_for: float, now: float) -> int:
    """Shrink by at most half at each step, and to zero only after a long enough quiet."""
    if now - last.shrunk_at < STEP_SECONDS:
        return last.replicas
    quiet = settings.window + settings.scale_down_delay + settings.scale_to_zero_pod_retention_period
    fewest = 1 if unused_for < quiet else 0
    return max(wanted, last.replicas // 2, fewest)


def back_off(failures: int) -> float:
    """Give the seconds before a replica is replaced, after this many have failed in a row."""
    return 0 if failures <= 1 else min(2.0 ** min(failures - 2, 10), 300)


def _replicas_for(load: float, settings: Autoscaling, current: int) -> int:
    exact = load / settings.load_per_replica
    if not settings.follows_requests and abs(exact - current) <= current * _TOLERANCE:
        return current
    return math.ceil(round(exact, 9))  # 2.1 / 0.7 is a hair above 3


def _mean(samples: Sequence[Sample], window: float) -> tuple[float, float]:
    """Give the mean load in the window that ends with the newest sample, and how much of it was seen."""
    start = samples[-1].at - window
    total = 0.0
    seen = 0.0
    for sample in reversed(samples):
        if sample.at <= start:
            break
        seconds = min(sample.seconds, sample.at - start)
        total += sample.load * seconds
        seen += seconds
    return (total / seen if seen else 0.0), seen


def _last_loaded_at(samples: Sequence[Sample], window: float) -> float:
    for sample in reversed(samples):
        if sample.load > 0:
            return sample.at
        if sample.at <= samples[-1].at - window:
            break
    return -math.inf
