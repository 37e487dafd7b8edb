"""What is known of one attempt's Job and pod: why they wait, and whether they have ended."""

import signal
import time
from contextlib import suppress

from rayfleet_actors.head.pools.kubernetes import causes
from rayfleet_actors.head.pools.kubernetes.api import EVENT, JOB, POD, Api, Object, Refused
from rayfleet_actors.head.pools.kubernetes.causes import Ending
from rayfleet_actors.head.pools.kubernetes.ownership import JOB_LABEL

_SHORTEST_INTERVAL = 1
_LONGEST_INTERVAL = 30
_KILLED = (128 + signal.SIGTERM, 128 + signal.SIGKILL)


class Watched:
    """Is told what the watches see, and asks Kubernetes itself where that is not enough."""

    def __init__(self, api: Api, name: str, lost_node_timeout: float) -> None:
        self.job: Object | None = None
        self.pod: Object | None = None
        self.disruption: str | None = None  # why Kubernetes began to end the pod
        self._api = api
        self._name = name
        self._lost_node_timeout = lost_node_timeout
        self._pod_is_watched = False
        self._pod_is_gone = False
        self._latest_event: str | None = None
        self._began_at = time.monotonic()
        self._events_read_at = self._began_at

    def see_pod(self, pod: Object, gone: bool) -> None:
        if self._is_the_pod(pod):
            self._keep(pod)
            self._pod_is_watched = True
            self._pod_is_gone |= gone

    def _is_the_pod(self, pod: Object) -> bool:
        """Say whether this is the attempt's one pod, which is the first that was seen."""
        return self.pod is None or bool(self.pod["metadata"]["uid"] == pod["metadata"]["uid"])

    def _keep(self, pod: Object) -> None:
        if self.pod and causes.ending(self.pod):
            return  # what follows its end tells nothing about the attempt
        self.pod = pod
        if not causes.ending(pod):
            self.disruption = self.disruption or causes.disruption(pod)

    @property
    def interval(self) -> float:
        """The seconds between looks at what no watch reports. They grow with the attempt's age."""
        age = time.monotonic() - self._began_at
        return min(_SHORTEST_INTERVAL + age / 4, _LONGEST_INTERVAL)

    async def ending(self) -> Ending | None:
        job = self.job
        if not self._pod_is_watched and _is_over(job):
            job = await self._ask_again()
        ending = causes.ending(self.pod) if self.pod else None
        if self.pod and ending:
            return await self._explained(self.pod, ending)
        if self._pod_is_gone:
            return self._ending_without_pod(job)
        deleted = self.pod["metadata"].get("deletionTimestamp") if self.pod else None
        if deleted and time.time() > causes.seconds(deleted) + self._lost_node_timeout:
            return Ending("lost", "its pod was deleted, and its node does not answer")
        return None

    async def _ask_again(self) -> Object | None:
        """Fetch the Job, and its pod if the Job is over, as the watches may lag."""
        job = await self._api.get(JOB, self._name)
        if _is_over(job):
            found = await self._api.find(POD, f"{JOB_LABEL}={self._name}")
            if not self._pod_is_watched:
                self._pod_is_gone = not found
            for pod in found:
                if self._is_the_pod(pod):
                    self._keep(pod)
        return job

    def _ending_without_pod(self, job: Object | None) -> Ending:
        if job and causes.condition(job, "Complete"):
            return Ending("exited", None, 0)
        missing = "pod" if job else "Job"
        return Ending("lost", self.disruption or f"its {missing} was deleted")

    async def _explained(self, pod: Object, ending: Ending) -> Ending:
        """Correct the pod's own account by what was seen before its end, and by its events."""
        if self.disruption:  # surer than comparing the node's clock with the API server's
            return Ending("lost", self.disruption, ending.exit_code)
        if ending.outcome == "exited" and "livenessProbe" in causes.container_spec(pod):
            events = {event.get("reason"): event for event in await self._events(pod)}
            if {"Unhealthy", "Killing"} <= events.keys():  # its status tells only of a signal
                reason = f"it failed its health check ({causes.words(events['Unhealthy'])})"
                return Ending("unhealthy", reason, ending.exit_code)
            if ending.exit_code in _KILLED:  # events may come late, or have expired
                return ending._replace(reason="it was killed, most likely for failing its health check")
        return ending

    async def why_waiting(self) -> str:
        cause = causes.why_waiting(self.pod) if self.pod else None
        if cause:
            return cause
        if self.job and self.job["spec"].get("suspend"):
            return "its Job is suspended, until its queue admits it"
        await self._refresh_latest_event()
        return self._latest_event or self._stage()

    def _stage(self) -> str:
        if self.pod is None:
            return "its Job has no pod yet"
        node = self.pod["spec"].get("nodeName")
        return f"its pod is starting on {node}" if node else "its pod waits for a node"

    async def _refresh_latest_event(self) -> None:
        subject = self.pod or self.job
        if subject and time.monotonic() - self._events_read_at > self.interval / 2:
            self._events_read_at = time.monotonic()
            self._latest_event = causes.latest_event(await self._events(subject))

    async def _events(self, subject: Object) -> list[Object]:
        with suppress(Refused):
            selector = f"involvedObject.uid={subject['metadata']['uid']}"
            events, _ = await self._api.snapshot(EVENT, fieldSelector=selector)
            return events
        return []


def _is_over(job: Object | None) -> bool:
    return job is None or bool(causes.condition(job, "Complete") or causes.condition(job, "Failed"))
