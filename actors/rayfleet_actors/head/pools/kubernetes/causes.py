"""Reads a pod's own account of why it waits, and how it ended. It calls nothing."""

from datetime import datetime
from typing import NamedTuple

from rayfleet.protocol.views import PortView
from rayfleet_actors.head.pools.kubernetes.api import Object
from rayfleet_actors.head.pools.kubernetes.pods import CONTAINER
from rayfleet_actors.protocol.messages import Outcome

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")


class Ending(NamedTuple):
    outcome: Outcome
    reason: str | None = None
    exit_code: int | None = None


def seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()


def condition(found: Object, type: str, status: str = "True") -> Object | None:
    conditions = found.get("status", {}).get("conditions") or []
    return next((each for each in conditions if (each["type"], each["status"]) == (type, status)), None)


def words(cause: Object) -> str:
    return str(cause.get("message") or cause.get("reason") or "no cause given").strip()[:1000]


def container_status(pod: Object) -> Object:
    statuses = pod.get("status", {}).get("containerStatuses", [])
    return next((each for each in statuses if each["name"] == CONTAINER), {})


def container_spec(pod: Object) -> Object:
    return next((each for each in pod["spec"]["containers"] if each["name"] == CONTAINER), {})


def started_at(pod: Object) -> float | None:
    state = container_status(pod).get("state", {})
    started = (state.get("running") or state.get("terminated") or {}).get("startedAt")
    if not started:
        return None
    return seconds(started) or None  # a container that failed to start gives 1970


def ports(pod: Object) -> list[PortView]:
    ip = pod.get("status", {}).get("podIP", "")
    if not ip:
        return []
    host = f"[{ip}]" if ":" in ip else ip
    numbers = [port["containerPort"] for port in container_spec(pod).get("ports", [])]
    return [PortView(port=port, host_port=port, address=f"{host}:{port}") for port in numbers]


def why_waiting(pod: Object) -> str | None:
    """Say why the pod has not started, or give None where only its events can tell."""
    if unscheduled := condition(pod, "PodScheduled", "False"):
        return f"unschedulable: {words(unscheduled)}"
    waiting = container_status(pod).get("state", {}).get("waiting", {})
    if waiting.get("reason") in _PULL_FAILURES:
        return f"cannot pull the image: {words(waiting)}"
    return f"{waiting['reason']}: {words(waiting)}" if waiting.get("message") else None


def ending(pod: Object) -> Ending | None:
    """Say how the pod ended, or give None if it has not."""
    status = pod.get("status", {})
    state = container_status(pod).get("state", {})
    if state.get("waiting", {}).get("reason") == "InvalidImageName":
        return Ending("launch_failed", why_waiting(pod))
    terminated = state.get("terminated") or {}
    if not terminated and status.get("phase") != "Failed":
        return None
    if taken := disruption(pod, terminated.get("finishedAt")):
        return Ending("lost", taken, terminated.get("exitCode"))
    return _undisturbed_ending(pod, terminated)


def _undisturbed_ending(pod: Object, terminated: Object) -> Ending:
    status = pod["status"]
    code = terminated.get("exitCode")
    cause = terminated.get("reason")
    if cause == "OOMKilled" and code:  # Kubernetes says so even if only a child was killed
        return Ending("out_of_memory", f"out of memory: {_memory_advice(pod)}", code)
    if cause in ("StartError", "ContainerCannotRun"):
        return _failure_to_start(words(terminated))
    if status.get("reason") == "Evicted":  # for passing a limit of its own, which it would pass again
        return Ending("overrun", f"evicted: {words(status)}", code)
    if not terminated or cause in ("ContainerStatusUnknown", "Unknown"):  # as after a node's reboot
        account = status if status.get("message") else terminated
        return Ending("lost", f"its pod failed: {words(account)}")
    return Ending("exited", None, code)


def _memory_advice(pod: Object) -> str:
    limit = container_spec(pod).get("resources", {}).get("limits", {}).get("memory")
    return f"its limit is {limit}; raise memory" if limit else "it reserved none; set memory"


def _failure_to_start(message: str) -> Ending:
    """Give the exit code that a shell would. Only the runtime's message tells the two apart."""
    missing = "not found" in message or "no such file" in message
    return Ending("launch_failed", f"cannot start: {message}", 127 if missing else 126)


def disruption(pod: Object, finished_at: str | None = None) -> str | None:
    """Say why the pod was taken away, unless it had finished by then.

    Its exit code does not tell, as a command may answer TERM with code 0.
    """
    metadata = pod["metadata"]
    finished = seconds(finished_at) if finished_at else float("inf")
    if taken := condition(pod, "DisruptionTarget"):
        since = seconds(taken["lastTransitionTime"])
        # The kubelet records its own evictions only after the kill.
        if taken.get("reason") == "TerminationByKubelet" or since <= finished:
            return f"Kubernetes took its pod away: {words(taken)}"
    if deleted := metadata.get("deletionTimestamp"):
        since = seconds(deleted) - metadata.get("deletionGracePeriodSeconds", 0)
        return "its pod was deleted" if since <= finished else None
    return None


def latest_event(events: list[Object]) -> str | None:
    def time(event: Object) -> str:
        return str(event.get("lastTimestamp") or event.get("eventTime") or "")

    telling = [each for each in events if each.get("type") == "Warning" or each.get("reason") == "Pulling"]
    return words(max(telling, key=time)) if telling else None
