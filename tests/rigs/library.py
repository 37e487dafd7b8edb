"""The scheduler's World with a real library. Time is a number, and collection runs only when it is called."""

import asyncio
import io
import tarfile
from types import SimpleNamespace

from rayfleet.specs.units import MIB
from rayfleet.storage.downloading import read_manifest
from rayfleet.storage.manifests import Entry, Manifest, Piece, digest_of
from rayfleet.storage.snapshots import Snapshot
from rayfleet_actors.head.artifacts.inventory import Inventory
from rayfleet_actors.head.artifacts.layout import OBJECTS, object_name
from rayfleet_actors.head.artifacts.library import Library
from rayfleet_actors.head.artifacts.storeroom import Storeroom
from rayfleet_actors.protocol.messages import AttemptKey
from rigs.world import World

HOUR = 3600
FILE_SERVER = SimpleNamespace(url=lambda method, name, size, absolute: f"/files/{name}")


class Upload:
    """A snapshot's tree, in which each file is an object."""

    def __init__(self, **files):
        self.contents = {digest_of(data): data for data in files.values()}
        entries = [Entry("outputs", "folder")]
        for name, data in files.items():
            piece = Piece(digest_of(data), digest_of(data), 0, len(data))
            entries.append(Entry(f"outputs/{name}", "file", pieces=(piece,)))
        manifest = Manifest(tuple(entries), {name: len(data) for name, data in self.contents.items()})
        self.tree = manifest.tree
        self.summary = manifest.summary
        self.manifest = digest_of(manifest.dump())
        self.contents[self.manifest] = manifest.dump()
        self.sizes = {name: len(data) for name, data in self.contents.items()}

    def snapshot(self, attempt=1, sequence=0):
        return Snapshot(self.tree, self.summary.size, self.summary.files, attempt, 0.0, sequence)


class LibraryWorld(World):
    def __init__(self, folder, **fleet):
        self.folder = folder
        self.library = None
        self.runner = asyncio.Runner()
        self.wait = self.runner.run
        super().__init__(fleet=fleet, folder=folder)
        self.store.db.execute("PRAGMA synchronous = OFF")
        self.store.db.execute("PRAGMA journal_mode = MEMORY")  # the World cannot copy a store with a WAL

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._close_library()
        self.runner.close()
        self.store.close()

    def _close_library(self):
        if self.library:
            self.wait(self.library.close())
            self.library.storeroom.close()

    def restart_scheduler(self):
        self._close_library()
        self.links.clear()
        settings = self.config.settings
        limit = settings.retention.size and settings.retention.size * MIB
        self.inventory = Inventory(self.store, limit, lambda: self.now)
        self.scheduler = self.new_scheduler(code=self.inventory)
        storeroom = Storeroom(self.folder, settings.storage, self.config.cluster)
        self.objects = storeroom.objects
        self.library = Library(self.inventory, storeroom, FILE_SERVER, self.scheduler, lambda: self.copied())

    async def copied(self):
        pass

    def put(self, upload):
        """Offer a tree's objects, and send those that are missing. Gives their names."""
        missing = self.wait(self.library.offer_objects(upload.sizes))
        for name in missing:
            self.objects.write(object_name(name), upload.contents[name])
        return set(missing)

    def commit(self, upload):
        self.put(upload)
        self.wait(self.library.commit_tree(upload.manifest))
        return upload

    def save(self, action, upload, attempt=1, sequence=0):
        self.commit(upload)
        self.wait(self.library.save_snapshot(AttemptKey(action, attempt), upload.snapshot(attempt, sequence)))
        return upload

    def write_code(self, content):
        return self.wait(self.sending_code(content))

    async def sending_code(self, content):
        async def parts():
            yield content

        digest = f"sha256:{digest_of(content)}"
        await self.library.write_code(digest, parts())
        return digest

    def start(self, id, **spec):
        self.submit({"id": id, **spec})
        while self.states(id) != ["running"]:
            self.run(1)

    def ended(self, id, outputs=None, **spec):
        self.start(id, **spec)
        if outputs:
            self.save(id, outputs)
        self.finish(id)
        return outputs

    def collect(self, after=0):
        self.now += after
        self.wait(self.library.tidy())

    def remove(self, *ids):
        return self.wait(self.library.remove(ids))

    def ids(self):
        return [view["id"] for view in self.scheduler.actions()]

    def stored(self):
        return {listed.name.removeprefix(f"{OBJECTS}/") for listed in self.objects.listing(OBJECTS)}

    def has(self, upload):
        return upload.sizes.keys() <= self.stored()

    # A `Source` for the engine.

    def find(self, tree):
        return self.wait(self.library.find_tree(tree))

    def get(self, object, offset=0, size=None):
        self.wait(self.library.locate_objects([object]))
        return self.objects.read(object_name(object), offset, size)

    def files(self, tree):
        """Fetch a tree's files, as a client would."""
        entries = [entry for entry in read_manifest(self, tree).entries if entry.kind == "file"]
        return {entry.path: b"".join(self.get(*piece[1:]) for piece in entry.pieces) for entry in entries}

    def tar(self, action):
        archive = self.wait(self.library.archives.of(action))
        data = b""
        while part := self.wait(archive.read(len(data))):
            data += part
        assert len(data) == archive.size
        return data


def files_of_tar(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if member.isreg()}
