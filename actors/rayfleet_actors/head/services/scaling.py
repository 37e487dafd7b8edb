"""Gathers one service's samples, and remembers the autoscaler's last decision."""

from bisect import bisect_right
from collections.abc import Sequence
from statistics import fmean

from rayfleet.planning.needs import need_of
from rayfleet.planning.replicas import Sample, Scale, decide
from rayfleet.protocol.views import ActionView
from rayfleet.specs.service import Autoscaling, ServiceSpec
from rayfleet_actors.protocol.gateway import Traffic

_LONGEST_GAP = 5  # seconds; what a replica used over a longer one is unknown


def within_bounds(replicas: int, settings: Autoscaling) -> int:
    return min(max(replicas, settings.fewest), settings.most)


class Scaler:
    """Sizes one service. Its history is not stored, so a new one keeps its size for a window."""

    def __init__(self, spec: ServiceSpec, replicas: int, now: float) -> None:
        self._spec = spec
        self._reserved_cpus = need_of(spec, 1).milli_cpus / 1000 or 1
        self._samples: list[Sample] = []
        self._scale = Scale.assumed(replicas, spec.autoscaling, now)
        self._sampled_at = now
        self._waking_since = now if replicas else None

    def step(self, traffic: Traffic, ready: Sequence[ActionView], now: float) -> int:
        """Take in the latest load, and give the number of replicas that the service should have."""
        settings = self._spec.autoscaling
        if settings.follows_requests:
            self._sample_requests(traffic)
        else:
            self._sample_usage(ready, now)
        too_old = now - 2 * settings.window - 2
        del self._samples[: bisect_right(self._samples, too_old, key=lambda sample: sample.at)]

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

    def explain(self, traffic: Traffic) -> str:
        """Give the figures behind the last step, for the log."""
        settings = self._spec.autoscaling
        load = f"its {settings.metric} is unknown"
        if self._samples:
            newest = self._samples[-1]
            window = [sample for sample in self._samples if sample.at > newest.at - settings.window]
            mean = fmean([sample.load for sample in window], [sample.seconds for sample in window])
            load = f"its {settings.metric} is {newest.load:.1f} now and {mean:.1f} over its window"
        return (
            f"{load}, against {settings.load_per_replica:g} a replica "
            f"({traffic.in_flight} requests in flight, {traffic.queued} queued; "
            f"bounds {settings.fewest} to {settings.most})"
        )

    def _sample_requests(self, traffic: Traffic) -> None:
        counts_arrivals = self._spec.autoscaling.metric == "rps"
        for load in traffic.load:
            if load.at > self._sampled_at:
                amount = load.rps if counts_arrivals else load.concurrency
                self._samples.append(Sample(load.at, load.seconds, amount))

    def _sample_usage(self, ready: Sequence[ActionView], now: float) -> None:
        seconds = now - self._sampled_at
        self._sampled_at = now
        used = [self._use_by(replica) for replica in ready]
        known = [amount for amount in used if amount is not None]
        if known and len(known) == len(used) and 0 < seconds <= _LONGEST_GAP:
            self._samples.append(Sample(now, seconds, sum(known)))

    def _use_by(self, replica: ActionView) -> float | None:
        """Give a replica's memory in MiB, or its CPU as a percentage of what it reserved."""
        if self._spec.autoscaling.metric != "cpu":
            return replica["usage"].get("memory_mib")
        cpus = replica["usage"].get("cpus")
        return None if cpus is None else 100 * cpus / self._reserved_cpus
