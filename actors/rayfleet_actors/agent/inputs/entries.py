"""One version of an input, as it lies on one of the node's disks."""

import hashlib
import json
import os
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from rayfleet.errors import FleetError
from rayfleet.storage.files import replace_file
from rayfleet.storage.manifests import Manifest
from rayfleet.storage.versions import Format, from_known_fields
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.inputs import trees
from rayfleet_actors.agent.workspace.disks import Disk
from rayfleet_actors.agent.workspace.workspaces import remove_tree
from rayfleet_actors.protocol.data import Input

# Linking takes about 25 microseconds a file. From this many on, a linked tree is kept ready.
LARGE_FROM_FILES = 5000
_MOST_SPARES = 2
_FACTS = Format("record of a cached input")


@dataclass(frozen=True)
class Facts:
    """What is known of an entry once it is whole."""

    key: str  # the input's `cache_key`
    name: str  # that its first user gave it
    size: int
    files: int
    fingerprint: str

    @property
    def is_large(self) -> bool:
        return self.files >= LARGE_FROM_FILES


@dataclass(frozen=True)
class Entry:
    path: str  # a folder, whose time is that of the last use

    @classmethod
    def of(cls, disk: Disk, *identity: object) -> "Entry":
        return cls(f"{disk.inputs}/{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]}")

    @property
    def data(self) -> str:
        """The folder that a fetch fills."""
        return f"{self.path}/data"

    @property
    def content(self) -> str:
        return f"{self.data}/content"

    def is_on(self, disk: Disk) -> bool:
        return os.path.dirname(self.path) == disk.inputs

    def is_beside(self, other: "Entry") -> bool:
        return os.path.dirname(self.path) == os.path.dirname(other.path)

    def read_facts(self) -> Facts | None:
        with suppress(OSError, FleetError, ValueError, TypeError):
            return from_known_fields(Facts, _FACTS.read(Path(self.path, "facts")))
        return None

    def mark_whole(self, given: Input, size: int, files: int) -> Facts:
        if os.path.isdir(self.content):
            os.chmod(self.content, 0o755)  # for a container's user, whatever the umask
        fingerprint = trees.fingerprint(self.content)
        if fingerprint is None:
            raise LaunchFailed(f"its copy in {self.path} cannot be read")
        facts = Facts(given.cache_key, given.name, size, files, fingerprint)
        _FACTS.write(Path(self.path, "facts"), asdict(facts))
        return facts

    def mark_partial(self) -> None:
        Path(self.path, "facts").unlink(missing_ok=True)

    def is_intact(self, facts: Facts) -> bool:
        return trees.fingerprint(self.content) == facts.fingerprint

    def keep_manifest(self, manifest: Manifest) -> None:
        replace_file(Path(self.path, "manifest"), manifest.dump())

    def has_manifest(self) -> bool:
        return os.path.exists(f"{self.path}/manifest")

    def read_manifest(self) -> Manifest | None:
        with suppress(OSError, FleetError, ValueError):
            return Manifest.load(Path(self.path, "manifest").read_bytes())
        return None

    def spares(self) -> list[Path]:
        return list(Path(self.path).glob("spare-*"))

    def lend_spare(self, target: str) -> bool:
        """Move a tree that is linked already to the target, if there is one."""
        spares = self.spares()
        if spares:
            trees.move_tree(str(spares[0]), target)
        return bool(spares)

    def keep_spare(self, tree: str) -> None:
        """Take a linked tree away at once. One too many becomes the oldest entry, and so is evicted first."""
        name = os.urandom(8).hex()
        if len(self.spares()) < _MOST_SPARES:
            trees.move_tree(tree, f"{self.path}/spare-{name}")
        else:
            surplus = f"{os.path.dirname(self.path)}/{name}"
            trees.move_tree(tree, surplus)
            os.utime(surplus, (0, 0))

    def make_spare(self, cancelled: threading.Event) -> None:
        draft = f"{self.path}/draft"
        remove_tree(draft)
        trees.link_tree(self.content, draft, cancelled)
        self.keep_spare(draft)
