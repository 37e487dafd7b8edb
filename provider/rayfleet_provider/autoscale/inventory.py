"""The cluster's machines as last listed, corrected by what we did and the cloud does not show yet."""

import logging
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from rayfleet_provider import tags as tag
from rayfleet_provider.cloud import Cloud, Instance, State, Tags
from rayfleet_provider.errors import BadConfig, CloudError, Denied

logger = logging.getLogger(__name__)

LONGEST_LAG = 300  # seconds for which our own knowledge outranks the cloud's list
_FRESH_ENOUGH = 15  # seconds for which questions about one machine are answered from the last listing
_FRESH_WHILE_WAITING = 2
LIVE = (State.PENDING, State.RUNNING)
SWITCHED_OFF = (State.STOPPED, State.DEAD)  # not billed


@dataclass
class _TagWrite:
    tags: dict[str, str]
    written_at: float | None = None  # None until the cloud has taken them


class Inventory:
    """Answers questions about machines with few calls to the cloud. Any thread may use it."""

    def __init__(self, cloud: Cloud, clock: Callable[[], float]) -> None:
        self._cloud = cloud
        self._clock = clock
        self._lock = threading.Lock()  # guards the fields below; never locked during a call
        self._listed: dict[str, Instance] = {}
        self._started: dict[str, tuple[Instance, float]] = {}  # launched or resumed, and not yet listed so
        self._tag_writes: dict[str, _TagWrite] = {}
        self._tagging: dict[str, threading.Lock] = {}  # keeps each machine's writes in order
        self.listed_at = float("-inf")

    def refresh(self) -> list[Instance]:
        began = self._clock()
        listed = {instance.id: instance for instance in self._cloud.instances()}
        with self._lock:
            if began >= self.listed_at:  # else a later listing has overtaken this one
                self._listed = listed
                self.listed_at = began
                self._forget_what_is_confirmed(began)
        return self.all()

    def _forget_what_is_confirmed(self, now: float) -> None:
        for node_id, (_, since) in list(self._started.items()):
            shown = node_id in self._listed and self._listed[node_id].state is not State.STOPPED
            if (shown and since <= now) or now - since > LONGEST_LAG:
                del self._started[node_id]
        for node_id, write in list(self._tag_writes.items()):
            gone = node_id not in self._listed and node_id not in self._started
            if gone or (write.written_at is not None and now - write.written_at > LONGEST_LAG):
                del self._tag_writes[node_id]
                self._tagging.pop(node_id, None)

    def all(self) -> list[Instance]:
        with self._lock:
            return [found for node_id in self._listed | self._started if (found := self._view(node_id))]

    def get(self, node_id: str) -> Instance | None:
        with self._lock:
            return self._view(node_id)

    def find(self, node_id: str, complete: Callable[[Instance], object] = bool) -> Instance | None:
        """Look a machine up in a recent listing. One that is not yet `complete` is listed more often."""
        found = self.get(node_id)
        fresh_enough = _FRESH_ENOUGH if found and complete(found) else _FRESH_WHILE_WAITING
        if self._clock() - self.listed_at > fresh_enough:
            try:
                self.refresh()
            except CloudError:
                if found is None:
                    raise
        return self.get(node_id)

    def known(self, node_id: str) -> Instance | None:
        """Look a machine up in the last listing, however old, and list again only if it is not there."""
        return self.get(node_id) or self.find(node_id)

    def _view(self, node_id: str) -> Instance | None:
        instance = self._started[node_id][0] if node_id in self._started else self._listed.get(node_id)
        write = self._tag_writes.get(node_id)
        if instance and write:
            return replace(instance, tags={**instance.tags, **write.tags})
        return instance

    def note_started(self, instances: Iterable[Instance]) -> None:
        with self._lock:
            self._started.update({instance.id: (instance, self._clock()) for instance in instances})

    def note_ended(self, node_ids: Iterable[str]) -> None:
        """Note that these were ended or stopped. From now on only the cloud's list says how they are."""
        with self._lock:
            for node_id in node_ids:
                if started := self._started.pop(node_id, None):
                    self._listed.setdefault(node_id, started[0])

    def tag(self, node_id: str, tags: Tags, *, must_land: bool = False) -> None:
        """Tag a machine, so that the tags read back at once. `write_tags` repeats a write that fails."""
        with self._lock:
            earlier = self._tag_writes.get(node_id)
            self._tag_writes[node_id] = _TagWrite({**(earlier.tags if earlier else {}), **tags})
        try:
            self.write_tags(node_id)
        except CloudError as error:
            if must_land or isinstance(error, Denied | BadConfig):
                raise
            logger.warning("Could not tag %s yet: %s", node_id, error)

    def unwritten(self) -> list[str]:
        with self._lock:
            return [node_id for node_id, write in self._tag_writes.items() if write.written_at is None]

    def write_tags(self, node_id: str) -> None:
        with self._lock:
            turn = self._tagging.setdefault(node_id, threading.Lock())
        with turn:
            write = self._tag_writes.get(node_id)
            if write and write.written_at is None:
                self._cloud.tag(node_id, write.tags)
                write.written_at = self._clock()


def has_joined(instance: Instance) -> bool:
    return instance.tags.get(tag.STATUS) == tag.UP_TO_DATE


def is_stopped_by_user(instance: Instance) -> bool:
    return instance.tags.get(tag.STOPPED_BY_USER) == "yes"


def is_of_type(instance: Instance, tags: Tags) -> bool:
    """Tell whether a machine has the role and the node type that these tags name."""
    return all(instance.tags.get(name) == tags.get(name) for name in (tag.KIND, tag.TYPE))


def is_outdated(instance: Instance, tags: Tags) -> bool:
    """Tell whether a machine was launched from another `node_config` than these tags name."""
    return instance.tags.get(tag.LAUNCH_CONFIG) != tags.get(tag.LAUNCH_CONFIG)
