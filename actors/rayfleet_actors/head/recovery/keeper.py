"""Joins the copy to a running scheduler, and tells users how it is doing."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rayfleet.errors import StoreError
from rayfleet.protocol.epochs import Epoch, format_time
from rayfleet.specs.units import format_seconds
from rayfleet.storage.objects import Objects
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.recovery import keys, log_copier, shipping, succession
from rayfleet_actors.head.recovery.copier import Copier, Pace
from rayfleet_actors.head.recovery.keys import Keys, Wrapped
from rayfleet_actors.head.recovery.log_copier import LogCopier
from rayfleet_actors.head.recovery.succession import Candidate, Succession
from rayfleet_actors.head.recovery.threads import Threads
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.head.store import copying
from rayfleet_actors.head.store.database import HEAD_FOLDER, STORE_FILE
from rayfleet_actors.protocol.checks import Check, finding

PACE = Pace()
_REWORDING_SECONDS = 60  # at least, between events that give another cause of one outage
_STORE_THREADS = 3  # for changes, for a whole, and for the fence
_LONGEST_QUIET_LAG = 120  # a first whole of a large store takes a while, and is no outage
_MOST_NAMED = 10

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Charge:
    """A head's right to run the cluster."""

    objects: Objects
    epoch: Epoch
    keys: Keys


def take_charge(config: FleetConfig, state: Path, name: str, token: str) -> Charge | None:
    """Leave the newest store and its keys in the head's folder, if the fleet has a bucket. Blocks."""
    objects = succession.bucket_of(config)
    if objects is None:
        return None
    head = state / HEAD_FOLDER
    candidate = Candidate(name, succession.origin_of(config, token))
    epoch = Succession(objects, state, candidate).take_charge()
    shipping.discard_drafts(head)
    own_keys = Keys(head, token, epoch.id)
    own_keys.unwrap(copying.read_shelf(head / STORE_FILE, keys.SHELF))
    return Charge(objects, epoch, own_keys)


class Keeper:
    def __init__(self, runtime: Runtime, charge: Charge) -> None:
        self._runtime = runtime
        self._charge = charge
        self._store = runtime.store
        self._shelf = self._store.shelf(copying.SHELF)
        self._restored_note: str | None = None
        self._missed_keys: list[Wrapped] | None = None  # None until this head's own are in the store
        self._announced: str | None = None  # the cause of an outage
        self._announced_at = 0.0

        store_threads = Threads(_STORE_THREADS, "copy")
        log_threads = Threads(log_copier.AT_ONCE + 1, "copy-logs")
        shipper = shipping.Shipper(charge.objects, charge.epoch, runtime.state / STORE_FILE)
        self._copier = Copier(self._store, shipper, store_threads, PACE)
        self._logs = LogCopier(runtime.scheduler, charge.objects, self._copier.copied, log_threads, PACE)
        runtime.on_close(store_threads.close)
        runtime.on_close(log_threads.close)
        runtime.copied = self._copier.copied
        runtime.logs_copied = self._logs.flushed
        runtime.log_fetched = self._logs.fetched
        runtime.head_checks += [self._check_copy, self._check_keys]

    def start(self) -> None:
        """Begin to copy. Call it before the scheduler's first tick."""
        self._take_over()
        self._wrap_keys()
        for work in (self._copier.run(), self._logs.run(), self._watch()):
            self._runtime.spawn(work)

    async def superseded(self) -> str:
        """Wait until this head must stop, record that for its provider, and return the cause."""
        cause = await asyncio.shield(self._copier.superseded)
        logger.error("%s", cause)
        succession.step_down(self._runtime.state.parent, self._charge.objects, cause)
        return cause

    def notes(self) -> list[str]:
        """List what whoever has brought this head up should know."""
        checks = (self._check_copy(), self._check_keys())
        warnings = [f"{check['detail']} To mend that, {check['fix']}." for check in checks if check["fix"]]
        return [*filter(None, [self._restored_note]), *warnings]

    def _take_over(self) -> None:
        facts = self._shelf.get(succession.RESTORED)
        if facts is None:
            return
        scheduler = self._runtime.scheduler
        with scheduler.atomically():
            if not facts["final"]:
                scheduler.take_over()
            data = {"copied_at": facts["written_at"], "epoch": self._charge.epoch.number}
            scheduler.announce("head.restored", self._charge.epoch.head, data)
            self._shelf.delete(succession.RESTORED)
        age = format_seconds(max(round(time.time() - facts["written_at"]), 0))
        self._restored_note = (
            f"Restored the head from its copy in {self._charge.objects}, which was last written {age} ago, "
            f"at {format_time(facts['written_at'])}."
        )
        if facts["over"]:
            self._restored_note += " It is newer than the store or backup that was here, and replaces that."
        logger.info("%s", self._restored_note)

    def _wrap_keys(self) -> None:
        with suppress(StoreError, OSError):  # `_watch` tries again
            self._runtime.secrets.key()
            self._runtime.secrets.token_key()
            self._missed_keys = self._charge.keys.wrap(self._store)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(PACE.shipment)
            if self._missed_keys is None:
                self._wrap_keys()
            with suppress(StoreError):
                self._beat()
                self._announce_health()

    def _beat(self) -> None:
        """Write something on an idle fleet, so that another cluster can tell that the copy is in use."""
        is_due = time.monotonic() - self._copier.shipped_at > succession.HEARTBEAT_SECONDS
        if is_due and not self._outage():
            self._shelf.put("alive_at", time.time())

    def _outage(self) -> str | None:
        lag = self._copier.lag()
        if self._copier.problem and lag > PACE.outage:
            return self._copier.problem
        return "The bucket does not answer." if lag > _LONGEST_QUIET_LAG else None

    def _announce_health(self) -> None:
        outage = self._outage()
        is_reworded = bool(outage and self._announced)
        is_too_soon = is_reworded and time.monotonic() - self._announced_at < _REWORDING_SECONDS
        if outage == self._announced or is_too_soon:
            return
        data = {"state": "down" if outage else "up", "reason": outage}
        self._runtime.scheduler.announce("connection.state", "copy", data)
        self._announced = outage
        self._announced_at = time.monotonic()
        if outage:
            logger.warning("The copy is falling behind, so the head's loss would cost more. %s", outage)
        else:
            logger.info("The copy is up to date again")

    def _check_copy(self) -> Check:
        fix = "check fleet.storage and the head's way to the bucket"
        if problem := self._copier.problem or self._outage():
            behind = format_seconds(round(self._copier.lag()))
            return finding("copy", "fail", f"The head's copy is {behind} behind. {problem}", fix)
        if self._logs.problem:
            return finding("copy", "warn", f"Logs are not being copied. {self._logs.problem}", fix)
        return finding("copy", "ok", f"the head is copied to {self._charge.objects}")

    def _check_keys(self) -> Check:
        missed = self._missed_keys or []
        losses = self._losses(missed) if missed else []
        if not losses:
            return finding("keys", "ok", "the head has the keys of its secrets and tokens")
        detail = f"An earlier head's keys are kept, but cannot be unwrapped. So {', and '.join(losses)}."
        remedies = " or ".join(dict.fromkeys(wrapped.remedy for wrapped in missed))
        return finding("keys", "warn", detail, f"{remedies}; or else make those again")

    def _losses(self, missed: list[Wrapped]) -> list[str]:
        losses = []
        if names := self._runtime.secrets.locked():
            losses.append(f"these secrets cannot be read: {_some_of(names)}")
        certificate = self._runtime.certificate
        changed_at = max((each.missed_since or 0 for each in missed if each.has_certificate), default=0)
        pinned = [view["id"] for view in self._runtime.tokens.views() if view["created_at"] < changed_at]
        if pinned and certificate and certificate.fingerprint:
            losses.append(f"these tokens do not trust the head's new certificate: {_some_of(pinned)}")
        return losses


def _some_of(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
