"""A slice for the user's own Ray actor or task."""

import threading
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

import tenacity

from rayfleet.client.lease_variables import beside
from rayfleet.client.session import POLL, Deadline, Session, Unreachable
from rayfleet.errors import Conflict, FleetError, WaitTimeout
from rayfleet.protocol.views import ENDED_STATES, LeaseView

_RECONNECT_SECONDS = 0.25


class Lease:
    """A slice that is held until `release()`, the end of its `with` block, or the death of this process."""

    # What a lease lacks that an earlier release has pickled.
    _indexes: list[int] | None = None
    _limits: Mapping[str, str] = {}

    def __init__(self, session: Session, id: str, deadline: Deadline) -> None:
        self.id = id
        self._session = session
        self._path = f"/v1/leases/{id}"
        self._released = False
        threading.Thread(target=self._keep, name=f"rayfleet-lease-{id}", daemon=True).start()
        try:
            view = self._granted(deadline)
        except BaseException:
            self.release()
            raise
        self.node = view["action"]["node"]
        self.gpus = view["action"]["gpus"]
        self._claim_id = view["claim_id"] or ""
        # An earlier release's head sends neither.
        self._indexes = view.get("cuda_indexes")
        self._limits = view.get("variables") or {}

    @property
    def options(self) -> dict[str, Any]:
        """The options that put a Ray actor or task on the slice: `.options(**lease.options)`."""
        from rayfleet.client._ray import bundle_of, inherited_variables

        if self._released:
            raise Conflict(f"Lease {self.id} has ended; use its options inside its `with` block.")
        variables = {
            **self._card_variables(),
            "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # or Ray would hide the cards again
            "RAYFLEET_ACTION_ID": self.id,
            "RAYFLEET_NODE_ID": self.node or "",
            "RAYFLEET_GPU_MEMORY_MIB": str(max((card["memory_mib"] for card in self.gpus), default=0)),
            **beside(self._limits, inherited_variables()),
        }
        return {
            "scheduling_strategy": bundle_of(self._claim_id),
            "num_cpus": 0,  # the fleet has reserved them, and the head's claim has none
            "num_gpus": 0,
            "runtime_env": {"env_vars": variables},
        }

    def _card_variables(self) -> dict[str, str]:
        uuids = ",".join(card["uuid"] for card in self.gpus)
        variables = {"CUDA_VISIBLE_DEVICES": uuids, "RAYFLEET_GPU_UUIDS": uuids}
        if self._indexes:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, self._indexes))
            variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        return variables

    def release(self) -> None:
        """Give the slice back, which ends what still holds its card. A second call does nothing."""
        if not self._released:
            self._released = True
            with suppress(FleetError):  # a lease that is no longer kept ends by itself
                self._session.json("DELETE", self._path, patience=5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Release it, and say why if the fleet had ended it, since Ray says only that a worker died."""
        self.release()
        if failure := self._failure():
            if error:
                error.add_note(failure)
            else:
                warnings.warn(failure, stacklevel=2)

    def _failure(self) -> str | None:
        with suppress(FleetError):
            action = self._session.json("GET", self._path, patience=0)["action"]
            if action["state"] == "failed":
                return f"Lease {self.id} failed: {action['reason']}"
        return None

    def __repr__(self) -> str:
        return f"Lease({self.id!r})"

    def _granted(self, deadline: Deadline) -> LeaseView:
        while True:
            query = {"wait": deadline.left(POLL)}
            view: LeaseView = self._session.poll("GET", self._path, None, deadline, query=query)
            if view["action"]["state"] in ENDED_STATES:
                raise Conflict(f"The lease ended before it was granted: {view['action']['reason']}")
            if view["claim_id"]:
                return view
            if not deadline.left():
                raise WaitTimeout(f"No slice came free in time: {view['action']['reason']}")

    def _keep(self) -> None:
        """Stay linked to the scheduler until the lease ends, and link again whenever the link breaks."""
        unreachable = tenacity.retry_if_exception_type(Unreachable)
        broken = tenacity.retry_if_result(lambda ended: not ended)
        retrying = tenacity.Retrying(retry=unreachable | broken, wait=tenacity.wait_fixed(_RECONNECT_SECONDS))
        with suppress(FleetError):  # the cluster is down, or this process has left it
            retrying(self._stay_linked)

    def _stay_linked(self) -> bool:
        """Block until the link breaks, and say whether the lease has ended."""
        if self._released:
            return True
        until_broken = self._session.transport.keep_lease(self._path)
        return until_broken()
