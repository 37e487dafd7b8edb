"""Gathers one service's samples, and remembers the autoscaler's last decision."""

from bisect import bisect_right
from collections.abc import Sequence

from rayfleet.planning.needs import need_of
from rayfleet.planning.replicas import Sample, Scale, decide
from rayfleet.protocol.views import ActionView
from rayfleet.specs.service import ServiceSpec
from rayfleet_actors.protocol.gateway import Traffic

_LONGEST_GAP = 5  # seconds; what a replica used over a longer one is unknown


class Scaler:
    """Its history is not stored, so a new one holds its size for a window."""

    def __init__(self, spec: ServiceSpec, replicas: int, now: float) -> None:
        self._spec = spec
        self._samples: list[Sample] = []
        self._scale = Scale.held(replicas, spec.autoscaling, now)
        self._sampled_at = now
        self._waking_since = now if replicas else None

    def step(self, traffic: Traffic, ready: Sequence[ActionView], now: float) -> int:
        settings = self._spec.autoscaling
        if settings.follows_requests:
            self._samples += [
                Sample(load.at, load.seconds, load.rps if settings.metric == "rps" else load.concurrency)
                for load in traffic.load
                if load.at > self._sampled_at
            ]
        else:
            self._sample_usage(ready, now)
        del self._samples[: bisect_right(self._samples, now - 2 * settings.window - 2, key=lambda s: s.at)]

        # Renting a node can outlast both the window and the patience of the client that asked.
        waking = self._waking_since is not None and now - self._waking_since < settings.progress_deadline
        in_use = waking or bool(traffic.in_flight or traffic.queued)
        asleep = self._scale.replicas == 0
        self._scale = decide(settings, self._samples, self._scale, ready=len(ready), in_use=in_use, now=now)
        if ready:
            self._waking_since = None
        elif asleep and self._scale.replicas:
            self._waking_since = now
        return self._scale.replicas

    def _sample_usage(self, ready: Sequence[ActionView], now: float) -> None:
        seconds, self._sampled_at = now - self._sampled_at, now
        if self._spec.autoscaling.metric == "cpu":
            reserved = need_of(self._spec, 1).milli_cpus / 1000 or 1
            used = [
                None if (cpus := a["usage"].get("cpus")) is None else 100 * cpus / reserved for a in ready
            ]
        else:
            used = [action["usage"].get("memory_mib") for action in ready]
        known = [amount for amount in used if amount is not None]
        if known and len(known) == len(used) and 0 < seconds <= _LONGEST_GAP:
            self._samples.append(Sample(now, seconds, sum(known)))
