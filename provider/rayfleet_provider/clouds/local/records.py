"""The records of a local cluster's nodes: one `node.json` in each node's folder."""

import contextlib
import fcntl
import json
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from pydantic import BaseModel, ConfigDict

from rayfleet.errors import NewerFormat
from rayfleet.storage.files import private_folder
from rayfleet.storage.versions import Format
from rayfleet_provider.errors import InstanceNotFound, UnreadableRecord
from rayfleet_provider.node.processes import MARK_VARIABLE, mark_of
from rayfleet_provider.retry import Retry

FORMAT = Format("local node's record")

_FILE = "node.json"
_WAITING = Retry(first_wait=0.01, longest_wait=0.1)
_LONGEST_WAIT_FOR_LOCK = 120  # seconds


class NodeRecord(BaseModel):
    model_config = ConfigDict(extra="allow")  # keeps the fields that a later release adds

    id: str
    key: str
    tags: dict[str, str]
    real_cards: bool
    temp: str
    stopped: bool
    launched_at: float
    keeper: int | None  # the process that stands for a worker's machine being on


class Records:
    """A record that is missing raises InstanceNotFound; one that is damaged or newer, UnreadableRecord."""

    def __init__(self, root: Path, cluster_name: str) -> None:
        self._root = root
        self._cluster_name = cluster_name

    def folder(self, node_id: str) -> Path:
        return self._root / "nodes" / node_id

    def file(self, node_id: str) -> Path:
        return self.folder(node_id) / _FILE

    def ids(self) -> list[str]:
        return [file.parent.name for file in sorted(self._root.glob(f"nodes/*/{_FILE}"))]

    def all(self) -> list[NodeRecord]:
        records = []
        for node_id in self.ids():
            with contextlib.suppress(InstanceNotFound):
                records.append(self.read(node_id))
        return records

    def read(self, node_id: str) -> NodeRecord:
        """Read a record without the lock. An older one is therefore migrated in memory alone."""
        file = self.file(node_id)
        with self._reading(node_id):
            return NodeRecord.model_validate(FORMAT.upgrade(json.loads(file.read_bytes()), file))

    @contextlib.contextmanager
    def editing(self, node_id: str) -> Iterator[NodeRecord]:
        """Read a record under the lock, and write it back. An older one is first copied and migrated."""
        with self.locked():
            with self._reading(node_id):
                record = NodeRecord.model_validate(FORMAT.read(self.file(node_id)))
            yield record
            self.write(record)

    def write(self, record: NodeRecord) -> None:
        FORMAT.write(self.file(record.id), record.model_dump(), durable=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep out other threads, other processes and this user's other clusters, which share the ports."""
        with (private_folder(self._root.parent) / ".lock").open("w") as lock:
            holder = f"The process that holds {lock.name}"  # it may be frozen
            _WAITING.poll(lambda: _try_to_lock(lock), holder, _LONGEST_WAIT_FOR_LOCK)
            yield

    @contextlib.contextmanager
    def _reading(self, node_id: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise InstanceNotFound(f"{node_id} no longer exists") from None
        except NewerFormat as error:
            raise UnreadableRecord(str(error)) from None
        except OSError as error:
            raise UnreadableRecord(f"{self.file(node_id)} cannot be read: {error.strerror}") from None
        except ValueError:
            raise UnreadableRecord(
                f"{self.file(node_id)} is damaged. Restore it, or give up the node and all that it runs "
                f"and stores with: {self._removal_command(node_id)}"
            ) from None

    def _removal_command(self, node_id: str) -> str:
        """Make the command that ends a node without its record. Deleting that alone would leak processes."""
        folder = shlex.quote(str(self.folder(node_id)))
        mark = mark_of(self._cluster_name, node_id)
        end = f"{shlex.quote(sys.executable)} -m rayfleet_provider.on_node end"
        return f"{MARK_VARIABLE}={mark} RAYFLEET_STATE_DIR={folder}/state {end} && rm -r {folder}"


def _try_to_lock(file: IO[str]) -> bool | None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return None
    return True
