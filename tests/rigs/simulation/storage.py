"""Trees whose files have sizes but no bytes, and a place in memory to keep them."""

import math
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from rayfleet.errors import NotFound, Unavailable
from rayfleet.specs.units import MIB
from rayfleet.storage.manifests import Entry, Manifest, Piece, digest_of
from rayfleet.storage.objects import Listed
from rayfleet_actors.head.artifacts.layout import object_name
from rayfleet_actors.head.artifacts.storeroom import Storeroom

# There are few contents, so that versions and actions share objects, and even whole trees.
_CONTENTS = 24


class Tree:
    def __init__(self, contents):
        entries = [Entry("outputs", "folder")]
        self.sizes = {}
        for index, content in enumerate(contents):
            name = digest_of(b"%d" % content)
            self.sizes[name] = (1 + content % 4) * MIB
            piece = Piece(name, name, 0, self.sizes[name])
            entries.append(Entry(f"outputs/{index}", "file", pieces=(piece,)))
        manifest = Manifest(tuple(entries), dict(self.sizes))
        self.contents = contents
        self.id = manifest.tree
        self.size = manifest.summary.size
        self.manifest_bytes = manifest.dump()
        self.manifest = digest_of(self.manifest_bytes)
        self.sizes[self.manifest] = len(self.manifest_bytes)
        self.keys = frozenset(map(object_name, self.sizes))


_tree_of = cache(Tree)


def some_tree(dice, after=None):
    """Make up a tree, or the version that follows another."""
    contents = list(after.contents) if after else dice.choices(range(_CONTENTS), k=dice.randint(1, 3))
    contents[dice.randrange(len(contents))] = dice.randrange(_CONTENTS)
    return _tree_of(tuple(contents))


class MemoryObjects:
    """The head's disk or the bucket. It is the same after a crash, and a bucket after the head's loss."""

    def __init__(self):
        self.sizes = {}
        self.room = math.inf  # of a head's disk
        self.on_delete = lambda names: None
        self._manifests = {}

    def __str__(self):
        return "memory"

    def put(self, tree, name):
        self.sizes[object_name(name)] = tree.sizes[name]
        self._manifests[object_name(tree.manifest)] = tree.manifest_bytes

    def read(self, name, offset=0, size=None):
        if name not in self.sizes:
            raise NotFound(name)
        return self._manifests[name][offset:][:size]

    def size(self, name):
        return self.sizes.get(name)

    def listing(self, prefix):
        return [Listed(name, size, "", 0.0) for name, size in self.sizes.items()]

    def delete(self, names):
        self.on_delete(names)
        for name in names:
            self.sizes.pop(name, None)

    def sign(self, method, names, seconds):
        return None


class SteppedStoreroom(Storeroom):
    """Has no threads. What would run in one happens at a moment of its own, and in a bucket it may fail."""

    def __init__(self, objects, is_on_disk, loop, is_refused):
        self.head = Path("/proc/unwritable")
        self.folder = SimpleNamespace(root=Path("/"))
        self.objects = objects
        self.is_on_disk = is_on_disk
        self._loop = loop
        self._is_refused = is_refused

    async def run(self, work, *arguments):
        await self._loop.pause()
        result = work(*arguments)
        await self._loop.pause()
        if self._is_refused():
            raise Unavailable("The bucket's answer was lost.")
        return result

    def room_on_disk(self):
        return self.objects.room - sum(self.objects.sizes.values())
