"""Takes charge of a cluster before its scheduler starts: the next epoch, and then the newest store.

Every call blocks. The process may be killed at any step, and the next start goes on from there.
"""

import hashlib
import os
import secrets
import shutil
import time
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rayfleet.errors import FleetError, NewerFormat, StoreError, Unavailable
from rayfleet.protocol import copies, epochs
from rayfleet.protocol.copies import Chain
from rayfleet.protocol.epochs import Epoch, Tenure
from rayfleet.protocol.exchange import ORDERS_FILE
from rayfleet.storage.files import private_folder, sync_to_disk
from rayfleet.storage.objects import Objects
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.recovery import fetching
from rayfleet_actors.head.recovery.log_parts import LOGS_MISSING
from rayfleet_actors.head.recovery.shipping import Shipper, Superseded
from rayfleet_actors.head.store import copying
from rayfleet_actors.head.store.copying import Position
from rayfleet_actors.head.store.database import HEAD_FOLDER, STORE_FILE, Store
from rayfleet_actors.head.store.shutdown import record_shutdown

RESTORED = "restored"  # in the copy's shelf, from a restore until the scheduler has begun to take over
HEARTBEAT_SECONDS = 60  # a live head writes to the copy at least this often
SILENCE_SECONDS = 3 * HEARTBEAT_SECONDS
EVENTS_SKIPPED = 10**9  # for each head, which may have given out numbers that the copy never had
_PATIENCE_SECONDS = 10
_ORIGIN_KEYS = ("cloud", "region", "project_id")


@dataclass(frozen=True)
class Candidate:
    """This head, as it presents itself in the bucket."""

    name: str
    origin: str


def bucket_of(config: FleetConfig) -> Objects | None:
    if config.settings.storage is None:
        return None
    from rayfleet.storage.opening import open_storage  # slow to import

    return open_storage(config.settings.storage, config.cluster, patience=_PATIENCE_SECONDS)


def origin_of(config: FleetConfig, token: str) -> str:
    provider = config.raw["provider"]
    facts = [provider.get(key) for key in _ORIGIN_KEYS]
    home = os.environ.get("RAYFLEET_HOME") if config.cloud == "local" else None
    return hashlib.sha256(repr([*facts, home, token.strip()]).encode()).hexdigest()[:16]


class Succession:
    def __init__(self, objects: Objects, state: Path, candidate: Candidate) -> None:
        self._objects = objects
        self._state = state
        self._head = state / HEAD_FOLDER
        self._candidate = candidate
        self._tenure = Tenure.read(state, str(objects))

    def take_charge(self) -> Epoch:
        """Return this head's epoch, once its store is the newest. Raises Superseded if it may not serve."""
        if self._tenure.refusal:
            raise Superseded(self._tenure.refusal)
        try:
            local = copying.read_position(self._head / STORE_FILE)
            return self._continued_epoch(local) or self._succeed(local)
        except Superseded as refusal:
            step_down(self._state, self._objects, str(refusal))
            raise

    def _continued_epoch(self, local: Position | None) -> Epoch | None:
        """Give the epoch with which a scheduler that merely restarts goes on."""
        epoch = self._tenure.epoch
        if not (epoch and self._tenure.in_charge and local and local.epochs[-1:] == [epoch.id]):
            return None
        try:
            Shipper(self._objects, epoch, self._head / STORE_FILE).check_not_behind(local.commits)
        except Superseded:
            raise
        except FleetError:
            pass  # An outage must not stop the fleet. This is checked again before anything is shipped.
        return epoch

    def _succeed(self, local: Position | None) -> Epoch:
        try:
            epoch = self._take_epoch(local)
            # Only what is listed after the epoch was taken is sure to have all that was acknowledged.
            chain = copies.find_chain(self._objects)
            if chain and not _covers(local, chain):
                self._restore(chain, epoch, had_store=local is not None)
            elif not (local and epoch.id in local.epochs):
                with closing(Store(self._head)) as store, store.transaction():
                    _enter(store, epoch, chain)
        except (Superseded, StoreError, NewerFormat):
            raise
        except (FleetError, OSError) as error:
            raise _unread(self._objects, error) from error
        self._record(epoch, in_charge=True)
        return epoch

    def _take_epoch(self, local: Position | None) -> Epoch:
        latest = epochs.latest(self._objects)
        chain = copies.find_chain(self._objects)
        if latest and latest == self._tenure.epoch and not (chain and chain.whole.epoch_id == latest.id):
            return latest  # an earlier try took it, and has written nothing
        if latest and chain and not _covers(local, chain):
            self._refuse_another_history(local, latest, chain)
            self._refuse_a_live_cluster(latest, chain)
        wanted = Epoch(
            number=max(latest.number if latest else 0, chain.whole.epoch if chain else 0) + 1,
            id=secrets.token_hex(8),
            head=self._candidate.name,
            history=latest.history if latest else (local and local.history) or secrets.token_hex(8),
            origin=self._candidate.origin,
            began_at=time.time(),
        )
        recorded = epochs.create(self._objects, wanted)
        if recorded != wanted:
            raise Superseded(f"This head was overtaken by {recorded.describe()}. Use that one, and end this.")
        self._record(wanted, in_charge=False)
        return wanted

    def _refuse_another_history(self, local: Position | None, latest: Epoch, chain: Chain) -> None:
        """Refuse to choose between two unrelated histories, unless this head's is simply out of date."""
        if local and local.history != latest.history and local.active_at > chain.written_at:
            raise Superseded(
                f"{self._objects} has the copy of another history than this head's, last written at "
                f"{epochs.format_time(chain.written_at)}. To keep this head's, give fleet.storage another "
                f"prefix. To use the copy, move {self._head / STORE_FILE}* and any backup of the cluster "
                "away. Then run `rayfleet up` again."
            )

    def _refuse_a_live_cluster(self, latest: Epoch, chain: Chain) -> None:
        """Refuse to fence a head that still writes, unless this one is new and of the same cluster."""
        silent_for = time.time() - max(chain.written_at, latest.began_at)
        if chain.final or silent_for > SILENCE_SECONDS or latest == self._tenure.epoch:
            return
        again = f"If that head is gone, run `rayfleet up` again in {SILENCE_SECONDS - silent_for:.0f} s."
        if self._tenure.epoch:
            raise Superseded(f"This head has been replaced by {latest.describe()}. Use that one. {again}")
        if latest.origin != self._candidate.origin:
            raise Superseded(
                f"Another cluster of this name seems to use {self._objects}: its head is "
                f"{latest.describe()}, and has another cloud, region or token. Give this cluster another "
                f"cluster_name, or another prefix in fleet.storage. {again}"
            )

    def _restore(self, chain: Chain, epoch: Epoch, had_store: bool) -> None:
        scratch = private_folder(self._head) / ".restoring"
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            fetching.fetch_chain(self._objects, chain, private_folder(scratch))
            shown_as = Path(chain.whole.name)
            with closing(Store(scratch, scratch_of=shown_as)) as store:
                with store.transaction():
                    _enter(store, epoch, chain)
                    facts = {"written_at": chain.written_at, "final": bool(chain.final), "over": had_store}
                    store.shelf(copying.SHELF).put(RESTORED, facts)
                if chain.final:
                    record_shutdown(store, copies.shut_down_at(self._objects, chain.final))
            (self._state / ORDERS_FILE).unlink(missing_ok=True)  # they know nothing of newer workers
            self._set_store_aside(epoch)
            (scratch / STORE_FILE).rename(self._head / STORE_FILE)
            sync_to_disk(self._head)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _set_store_aside(self, epoch: Epoch) -> None:
        # SQLite's own files go first, or it would apply them to the store that is moved in.
        for suffix in ("-shm", "-wal", ""):
            with suppress(FileNotFoundError):
                older = self._head / f"{STORE_FILE}{suffix}"
                older.rename(self._head / f"{STORE_FILE}.before-epoch-{epoch.number}{suffix}")

    def _record(self, epoch: Epoch, in_charge: bool) -> None:
        self._tenure = replace(self._tenure, epoch=epoch, in_charge=in_charge)
        self._tenure.write(self._state)


def _covers(local: Position | None, chain: Chain) -> bool:
    """Tell whether a store has all that the copy has."""
    if local is None or chain.whole.epoch_id not in local.epochs:
        return False
    return local.epochs[-1] != chain.whole.epoch_id or local.commits >= chain.end


def _enter(store: Store, epoch: Epoch, chain: Chain | None) -> None:
    copying.enter_epoch(store, epoch.history, epoch.id)
    if chain:
        copying.skip_events(store, (epoch.number - chain.whole.epoch) * EVENTS_SKIPPED)
        store.shelf(copying.SHELF).put(LOGS_MISSING, True)


def step_down(state: Path, objects: Objects, cause: str) -> None:
    """Record that this head may not serve, for its provider and for a scheduler that restarts."""
    with suppress(OSError):  # both also ask the bucket
        Tenure.read(state, str(objects)).refused(cause).write(state)


def prepare_for_up(config: FleetConfig, state: Path) -> bool:
    """Let a head that has stepped down try to take charge once more, and say whether there is a copy."""
    objects = bucket_of(config)
    if objects is None:
        return False
    tenure = Tenure.read(state, str(objects))
    if tenure.in_charge:
        return True
    if tenure.refusal:
        tenure.refused(None).write(state)
    try:
        return bool(copies.list_parts(objects))
    except FleetError as error:
        raise _unread(objects, error) from error


def _unread(objects: Objects, cause: Exception) -> Unavailable:
    return Unavailable(
        f"This head does not start until it has read the copy in {objects}, which may have the cluster's "
        f"history. {cause}"
    )
