"""Uploads, downloads, removals and collection, interleaved at random with crashes and lost heads.

No tree that the store or its copy names ever lacks an object, and all else is freed in the end.
"""

import asyncio
import json
import os
import random
import sqlite3
from collections import Counter
from contextlib import closing, suppress

import pytest

from rayfleet.errors import Conflict, InvalidInput, NoRoom, NotFound, Unavailable
from rayfleet.storage.objects import Listed
from rayfleet_actors.head.artifacts import garbage, inventory, storeroom
from rayfleet_actors.head.artifacts.layout import object_name
from rayfleet_actors.protocol.messages import AttemptKey
from rigs.library import HOUR, LibraryWorld, Upload

SEEDS = int(os.environ.get("RAYFLEET_LIBRARY_SEEDS", "25"))
CONTENTS = [bytes([number]) * 1000 for number in range(8)]  # few, so that trees share them
CODE = [CONTENTS[0], b"other code"]
LIMIT = 7000


class Bucket:
    """A deletion may get no answer, and be carried out half a minute later."""

    def __init__(self, story):
        self.story = story
        self.contents = {}
        self.late = []

    def read(self, name, offset=0, size=None):
        if name not in self.contents:
            raise NotFound(name)
        return self.contents[name][offset:][:size]

    def write(self, name, data):
        self.contents[name] = data if isinstance(data, bytes) else data.read_bytes()

    def size(self, name):
        return len(self.contents[name]) if name in self.contents else None

    def listing(self, prefix):
        return iter([Listed(name, len(data), "", 0) for name, data in self.contents.items()])

    def sign(self, method, names, seconds):
        return names

    def delete(self, names):
        if self.story.has_faults and self.story.random.random() < 0.1:
            self.late += names
            raise Unavailable("no answer")
        self.remove(names)

    def remove(self, names):
        for name in names:
            self.story.seen["deleted"] += self.contents.pop(name, None) is not None
        self.story.check()


class Story:
    def __init__(self, folder, seed, monkeypatch):
        self.random = random.Random(seed)
        self.seen = Counter()
        self.has_faults = True
        self.bucket = Bucket(self)
        self.uploads = {}  # by tree
        self.tasks = []
        self.acknowledged = {}  # by action: the sequence of its last saved snapshot
        self.copy_needs = set()
        self.epoch = 0  # rises whenever a transfer under way loses its claim to be spared
        self.sequence = 0
        self.limit = self.random.choice([None, LIMIT])
        for module in (inventory, garbage):
            monkeypatch.setattr(module, "BATCH", 2)
        monkeypatch.setattr(storeroom, "_open_storage", lambda *_: self.bucket)
        monkeypatch.setattr(storeroom.Storeroom, "run", self.in_thread)
        self.world = LibraryWorld(folder, storage="s3://never-asked/fleet")
        self.world.copied = self.copied
        self.world.inventory._limit = self.limit
        self.world.copy_store()

    async def pause(self):
        for _ in range(self.random.choice([0, 1, 3, 12])):
            await asyncio.sleep(0)

    async def in_thread(self, work, *arguments):
        await self.pause()
        result = work(*arguments)
        await self.pause()
        return result

    async def copied(self):
        await self.pause()
        self.world.copy_store()
        self.copy_needs = self.needs(self.world.store.db)
        await self.pause()

    def needs(self, db):
        trees = db.execute("SELECT tree FROM snapshots UNION SELECT tree FROM inputs WHERE tree NOT NULL")
        code = db.execute("SELECT substr(code, 8) FROM actions WHERE code NOT NULL")
        names = {name for (tree,) in trees for name in self.uploads[tree].sizes} | {name for (name,) in code}
        return set(map(object_name, names))

    def check(self):
        db = self.world.store.db
        assert self.needs(db) <= self.bucket.contents.keys(), "a named tree has lost an object"
        assert self.copy_needs <= self.bucket.contents.keys(), "a tree that the copy names has lost an object"
        for (tree,) in db.execute("SELECT id FROM trees").fetchall():
            assert set(map(object_name, self.uploads[tree].sizes)) <= self.bucket.contents.keys()
        for action, record in db.execute("SELECT action, record FROM snapshots").fetchall():
            assert json.loads(record)["sequence"] >= self.acknowledged.get(action, 0)

    # What users and agents do.

    def some_action(self):
        return self.random.choice(self.world.ids() or ["none"])

    async def upload(self):
        chosen = sorted(self.random.sample(range(len(CONTENTS)), self.random.randint(1, 3)))
        upload = Upload(**{f"file{number}": CONTENTS[number] for number in chosen})
        self.uploads[upload.tree] = upload
        epoch = self.epoch
        for name in await self.world.library.offer_objects(upload.sizes):
            await self.pause()
            self.bucket.write(object_name(name), upload.contents[name])
        await self.pause()
        try:
            await self.world.library.commit_tree(upload.manifest)
        except Conflict:
            assert self.epoch != epoch, "an upload under way has lost an object"
            raise
        return upload

    async def save(self):
        action = self.some_action()
        upload = await self.upload()
        self.sequence += 1
        sequence = self.sequence
        await self.pause()
        await self.world.library.save_snapshot(AttemptKey(action, 1), upload.snapshot(1, sequence))
        self.acknowledged[action] = max(sequence, self.acknowledged.get(action, 0))
        self.seen["saved"] += 1

    async def submit(self):
        spec = {"id": f"action{self.random.getrandbits(40)}"}
        if self.random.random() < 0.4:
            spec["inputs"] = {"data": f"tree:{(await self.upload()).tree}"}
        if self.random.random() < 0.3:
            content = self.random.choice(CODE)
            spec["code"] = await self.world.sending_code(content)
        if self.random.random() < 0.2:
            spec["resume_from"] = self.some_action()
        await self.pause()
        self.world.submit(spec)

    async def fetch(self):
        snapshot = self.world.library.snapshot(self.some_action())
        epoch = self.epoch
        if snapshot and await self.world.library.find_tree(snapshot.tree):
            for name in list(self.uploads[snapshot.tree].sizes) * 20:  # a long download
                await self.pause()
                assert self.epoch != epoch or self.bucket.size(object_name(name)), (
                    "a download has lost an object"
                )

    async def stop(self):
        self.world.scheduler.stop(self.some_action())

    async def remove(self):
        self.epoch += 1
        self.seen["removed"] += len(await self.world.library.remove([self.some_action()]))

    async def collect(self):
        await self.world.library.tidy()

    async def take_stock(self):
        await self.world.library.take_stock()

    async def attempt(self, step):
        with suppress(Conflict, InvalidInput, NoRoom, NotFound, Unavailable):
            await step()

    # What happens to them.

    def let_time_pass(self):
        self.finish_late_deletions()
        self.epoch += 1
        self.world.now += self.random.choice([100, 700, 2 * HOUR, 7 * HOUR])

    def finish_late_deletions(self):
        late, self.bucket.late = self.bucket.late, []
        self.bucket.remove(late)

    def crash(self, with_disk=False):
        for task in self.tasks:
            task.cancel()
        self.world.wait(self.world.library.close())
        self.join()
        self.finish_late_deletions()
        if with_disk:
            with closing(sqlite3.connect(":memory:")) as copy:
                copy.deserialize(self.world.copy)
                copy.backup(self.world.store.db)
        self.world.restart_scheduler()
        self.world.inventory._limit = self.limit

    def join(self):
        if self.tasks:
            self.world.wait(asyncio.wait(self.tasks))
        for task in self.tasks:
            if not task.cancelled():
                task.result()
        self.tasks = []

    def play(self):
        steps = [self.submit, self.save, self.fetch, self.stop, self.remove, self.collect, self.take_stock]
        faults = [self.let_time_pass, self.crash, lambda: self.crash(with_disk=True), self.join]
        loop = self.world.runner.get_loop()
        for _ in range(150):
            if self.random.random() < 0.15:
                self.random.choices(faults, [5, 1, 1, 2])[0]()
            else:
                [step] = self.random.choices(steps, [4, 10, 3, 3, 1.5, 5, 1])
                self.tasks.append(loop.create_task(self.attempt(step)))
            self.world.wait(self.pause())
            self.check()

    def settle(self):
        self.has_faults = False
        self.join()
        self.crash()
        self.world.wait(self.world.library.take_stock())
        self.world.collect(after=8 * 24 * HOUR)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n > 0)) for n in range(SEEDS)])
def test_no_named_tree_loses_an_object_and_all_else_is_freed(tmp_path, seed, monkeypatch):
    story = Story(tmp_path, seed, monkeypatch)
    with story.world as world:
        story.play()
        story.settle()

        assert story.seen["deleted"] > 0
        assert story.bucket.contents.keys() == story.needs(world.store.db)
        assert world.library.usage().kept == sum(map(len, story.bucket.contents.values()))
        assert world.store.rows("SELECT * FROM loose_trees") == []
        for id in world.ids():
            world.scheduler.stop(id)
        world.remove(*world.ids())
        world.collect(after=8 * 24 * HOUR)
        assert (story.bucket.contents, world.library.usage().kept) == ({}, 0)
        assert world.store.rows("SELECT tree FROM contents UNION SELECT id FROM trees") == []
