"""Judges a service's versions: when one has proved itself, and when it is given up."""

from rayfleet.specs.units import format_seconds
from rayfleet_actors.head.services.records import Version
from rayfleet_actors.head.services.replicas import Replicas

PROVING_SECONDS = 10  # for which a new version must stay ready before it replaces one that works
STEADY_SECONDS = 60  # a replica that was ready for this long did not crash "in a row" with those before it
MOST_CRASHES_WITH_A_FALLBACK = 3


class Judge:
    def __init__(self, replicas: Replicas, now: float) -> None:
        self.watched_since = now  # no deadline counts the time when nobody could see the replicas
        self._replicas = replicas
        self._furthest = (0, 0)  # a version that replaces another, and the most ready replicas it has had
        self._advanced_at = now

    def trial_size(self, trial: Version) -> int:
        """Count the replicas to try. Beside a serving version, one is proof enough."""
        settings = trial.spec.autoscaling
        return 1 if self._replicas.record.serving else max(settings.initial_scale, settings.fewest)

    def has_working_version(self) -> bool:
        """Say whether the serving version has a ready replica, or else no known reason not to get one."""
        serving = self._replicas.record.serving
        return serving is not None and (bool(self._replicas.ready(serving)) or not serving.crash)

    def is_proven(self, trial: Version) -> bool:
        seconds = PROVING_SECONDS if self.has_working_version() else 0
        return bool(self._replicas.ready(trial, seconds)) or self.trial_size(trial) == 0

    def is_established(self, serving: Version) -> bool:
        """Say whether the version before it need no longer be kept to go back to."""
        replicas = self._replicas
        is_steady = bool(replicas.ready(serving, STEADY_SECONDS)) or replicas.record.desired == 0
        return is_steady and not replicas.older()

    def is_overdue(self, version: Version, since: float, now: float) -> bool:
        return now - max(since, self.watched_since) >= version.spec.autoscaling.progress_deadline

    def failure_of_trial(self, trial: Version, now: float) -> str | None:
        if crashing := _crashing(trial, has_fallback=self._replicas.record.serving is not None):
            return crashing
        if not self._replicas.ready(trial) and self.is_overdue(trial, trial.deployed_at, now):
            return self._late(trial, "was not ready")
        return None

    def failure_of_serving(self, serving: Version, now: float) -> str | None:
        replicas = self._replicas
        ready = len(replicas.ready(serving))
        if replicas.record.previous is None:
            return None if ready else _crashing(serving, has_fallback=False)
        if (serving.number, ready) > self._furthest or not replicas.older():
            self._furthest = (serving.number, ready)
            self._advanced_at = now
        if self.is_overdue(serving, self._advanced_at, now):
            return self._late(serving, "got no further replica ready")
        return _crashing(serving, has_fallback=True)

    def _late(self, version: Version, what: str) -> str:
        deadline = format_seconds(version.spec.autoscaling.progress_deadline)
        cause = self._replicas.obstacle(version) or "no replica started"
        return f"version {version.number} {what} within its progress_deadline of {deadline}: {cause}"


def _crashing(version: Version, has_fallback: bool) -> str | None:
    if version.halted:
        return f"version {version.number} {version.halted}"
    if has_fallback and version.crashes >= MOST_CRASHES_WITH_A_FALLBACK:
        return f"version {version.number} lost {version.crashes} replicas in a row: {version.crash}"
    return None
