"""All that the SDK needs of Ray. Imported only by a process that uses Ray itself."""

from collections.abc import Callable
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rayfleet.client.session import Reply, Unreachable
from rayfleet.errors import Unavailable
from rayfleet.protocol.catalog import NAMESPACE, SCHEDULER_ACTOR


class ActorTransport:
    """The HTTP API as calls to the scheduler's actor, for nodes that cannot reach the head's loopback."""

    def __init__(self, token: str | None) -> None:
        self._credentials = {"authorization": f"Bearer {token}"} if token else {}
        self._actor: Any = None

    @classmethod
    def find(cls, token: str | None) -> "ActorTransport | None":
        """Find the scheduler, or give None if this process belongs to a Ray cluster that has none."""
        transport = cls(token)
        try:
            transport._scheduler()
        except Unreachable:
            return None
        return transport

    def send(self, method: str, target: str, headers: dict[str, str], body: bytes, timeout: float) -> Reply:
        try:
            return Reply(*ray.get(self._call(method, target, headers, body), timeout=timeout))
        except ray.exceptions.RayError as error:
            self._actor = None
            cause = f"The fleet's scheduler does not answer ({type(error).__name__})."
            raise Unreachable(cause, sent=True) from None

    def keep_lease(self, lease_path: str) -> Callable[[], bool]:
        if not ray.is_initialized():  # a call would connect again
            raise Unavailable("This process has left its Ray cluster.")
        # Ray fails an unresolved reference when its owner dies, which the scheduler takes for a hang-up.
        lifeline = self._call("GET", f"{lease_path}/end", {}, b"")
        # A future, since a thread that waits in ray.get can crash Ray's shutdown.
        answer = self._call("POST", f"{lease_path}/hold", {}, [lifeline]).future()

        def until_broken() -> bool:
            return answer.exception() is None and bool(answer.result()[0] < 500)

        return until_broken

    def close(self) -> None:
        self._actor = None

    def _scheduler(self) -> Any:
        if self._actor is None:
            try:
                self._actor = ray.get_actor(SCHEDULER_ACTOR, namespace=NAMESPACE)
            except (ValueError, ConnectionError):
                raise Unreachable("The fleet's scheduler is not running.", sent=False) from None
        return self._actor

    def _call(self, method: str, target: str, headers: dict[str, str], body: object) -> Any:
        once = self._scheduler().http.options(max_task_retries=0)  # the session knows what may be repeated
        return once.remote(method, target, headers | self._credentials, body)


def inherited_variables() -> dict[str, str]:
    """Give the `env_vars` that this job, task or actor passes on to those that it starts."""
    return dict(ray.get_runtime_context().runtime_env.env_vars()) if ray.is_initialized() else {}


def bundle_of(claim_id: str) -> Any:
    """Make the strategy that schedules Ray work into a node's claim.

    It is made from the id alone, so it needs no connection and `ray.init()` may come later.
    """
    group = PlacementGroup(ray.PlacementGroupID(bytes.fromhex(claim_id)))
    return PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=0)
