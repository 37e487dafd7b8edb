"""Services whose records this release cannot read.

Each is listed as failed, with the cause, and gets no requests. Its record, its code and its replicas are left
as they are, for a release that can read it, until an admin deletes it.
"""

import json
import logging

from rayfleet.protocol.service_views import ServiceView
from rayfleet.protocol.views import LIVE_STATES
from rayfleet.specs.action import UPLOADED_CODE
from rayfleet.specs.data import SNAPSHOT_INPUT, UPLOADED_INPUT
from rayfleet_actors.head.scheduler.core import Scheduler
from rayfleet_actors.head.services.records import SHELF
from rayfleet_actors.head.stored import Unreadable

logger = logging.getLogger(__name__)


class UnreadableService:
    def __init__(self, scheduler: Scheduler, name: str, error: Unreadable) -> None:
        self.explanation = f"{error} To give it up, run as an admin: rayfleet service delete {name}"
        self._scheduler = scheduler
        self._shelf = scheduler.store.shelf(SHELF)
        self._name = name
        logger.error("%s", self.explanation)

    def code_digests(self) -> set[str]:
        return set(UPLOADED_CODE.findall(json.dumps(self._shelf.get(self._name))))

    def trees(self) -> set[str]:
        text = json.dumps(self._shelf.get(self._name))
        return {*UPLOADED_INPUT.findall(text), *SNAPSHOT_INPUT.findall(text)}

    def view(self) -> ServiceView:
        return ServiceView(
            name=self._name,
            pool=None,
            user=None,
            url=None,
            auth="token",
            state="failed",
            reason=self.explanation,
            version=None,
            latest_version=None,
            failure=self.explanation,
            replicas=0,
            desired=None,
            in_flight=None,
            queued=None,
            created_at=None,
            instances=[],
            spec={},
        )

    def delete(self) -> None:
        """Stop its replicas and remove its record, in one transaction."""
        scheduler = self._scheduler
        event = {"state": "deleted", "version": None, "reason": "on request", "user": None}
        with scheduler.atomically():
            after = None
            while page := scheduler.actions(LIVE_STATES, service=self._name, after=after):
                for replica in page:
                    scheduler.stop(replica["id"], reason="its service was deleted", code="replica_retired")
                after = page[-1]["id"]
            self._shelf.delete(self._name)
            scheduler.announce("service.state", self._name, event)
