"""Which head is in charge of a cluster that has `fleet.storage`.

A head takes charge by creating the next numbered record in the bucket, which only one can. It has been
replaced as soon as the record after its own exists. The scheduler and the provider each look for that.
"""

import json
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from rayfleet.errors import Conflict, NewerFormat, NotFound
from rayfleet.protocol import copies
from rayfleet.storage.objects import Objects
from rayfleet.storage.versions import Format, from_known_fields

TENURE_FILE = "epoch.json"  # in the state folder, and not in the head's folder: no backup may carry it
_FOLDER = f"{copies.PREFIX}/epochs"
_EPOCH = Format("record of a head")  # its number also stands for the layout of the whole copy
_TENURE = Format("record of this head's epoch")


@dataclass(frozen=True)
class Epoch:
    number: int
    id: str
    head: str  # for people
    history: str  # the same for all heads that carry on one store
    origin: str  # a digest of the cloud, region and token, which tells two clusters of one name apart
    began_at: float

    def describe(self) -> str:
        return f"{self.head}, which took charge at {format_time(self.began_at)}"


def format_time(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(at))


def _name(number: int) -> str:
    return f"{_FOLDER}/{number:08}"


def _read(objects: Objects, number: int) -> Epoch:
    name = _name(number)
    content = objects.read(name)
    try:
        return from_known_fields(Epoch, _EPOCH.upgrade(json.loads(content), f"{objects}/{name}"))
    except NewerFormat:
        raise
    except (ValueError, TypeError):
        raise copies.damaged(objects, f"{name} cannot be read") from None


def latest(objects: Objects) -> Epoch | None:
    names = [listed.name.rpartition("/")[2] for listed in objects.listing(_FOLDER)]
    numbers = [int(name) for name in names if name.isdecimal()]
    return _read(objects, max(numbers)) if numbers else None


def create(objects: Objects, epoch: Epoch) -> Epoch:
    """Record an epoch unless its number is taken, and return the one that has the number."""
    try:
        objects.create(_name(epoch.number), json.dumps(_EPOCH.stamp(asdict(epoch))).encode())
    except Conflict:
        return _read(objects, epoch.number)  # it is our own if the answer to a first try was lost
    return epoch


def successor(objects: Objects, epoch: Epoch) -> str | None:
    """Describe the head that has replaced this epoch's, if one has. It takes one request."""
    try:
        content = objects.read(_name(epoch.number + 1))
    except NotFound:
        return None
    try:
        return from_known_fields(Epoch, json.loads(content)).describe()
    except (ValueError, TypeError, AttributeError):  # a record of any format fences
        return "another head"


@dataclass(frozen=True)
class Tenure:
    """What a head knows of its own epoch. The scheduler writes it, and the provider reads it."""

    storage: str  # the URL under which the epoch was taken
    epoch: Epoch | None = None
    in_charge: bool = False  # it took the epoch, has the newest store, and has not seen a successor
    refusal: str | None = None  # why it will not try to take charge until the next `rayfleet up`

    def write(self, state: Path) -> None:
        _TENURE.write(state / TENURE_FILE, asdict(self), durable=True)

    @classmethod
    def read(cls, state: Path, storage: str) -> "Tenure":
        """Read this head's record. Without one for this storage, the head has yet to take charge."""
        try:
            record = _TENURE.read(state / TENURE_FILE)
            epoch = record["epoch"] and from_known_fields(Epoch, record["epoch"])
            tenure = from_known_fields(cls, record | {"epoch": epoch})
        except NewerFormat:
            raise
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return cls(storage)
        return tenure if tenure.storage == storage else cls(storage)

    def refused(self, cause: str | None) -> "Tenure":
        return replace(self, in_charge=False, refusal=cause)
