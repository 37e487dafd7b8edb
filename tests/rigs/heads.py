"""Heads without a scheduler, on a bucket in memory that fails at any chosen step."""

import asyncio
import time

from rayfleet.errors import Conflict, NotFound, Unavailable
from rayfleet.protocol import copies
from rayfleet.storage.objects import Listed
from rayfleet_actors.head.recovery.copier import Copier, Pace
from rayfleet_actors.head.recovery.shipping import Shipper
from rayfleet_actors.head.recovery.succession import Candidate, Succession
from rayfleet_actors.head.store.database import HEAD_FOLDER, STORE_FILE, Store

HURRIED = Pace(shipment=0.001, least_gap=0, fence=0.005, barrier=30, running_log=0, most_changes=3)


class MemoryObjects:
    """One head's way to a bucket. `on_step` is called before and after each request takes effect."""

    def __init__(self, contents):
        self.contents = contents  # by name: the bytes, and when they were written
        self.on_step = lambda: None
        self.is_cut = False
        self.requests = []

    def __str__(self):
        return "s3://memory/fleet/demo"

    def cut_after(self, steps):
        """Fail from that step on, which is all that a bucket sees of a head being killed."""
        remaining = iter(range(steps))

        def step():
            if next(remaining, None) is None:
                self.is_cut = True

        self.on_step = step

    def mend(self):
        self.on_step = lambda: None
        self.is_cut = False

    def _step(self):
        self.on_step()
        if self.is_cut:
            raise Unavailable("The connection broke.")

    def _request(self, verb, effect):
        self._step()
        self.requests.append(verb)
        try:
            return effect()
        finally:
            self._step()

    def _put(self, name, data):
        self.contents[name] = (data if isinstance(data, bytes) else data.read_bytes()), time.time()

    def read(self, name, offset=0, size=None):
        def effect():
            if name not in self.contents:
                raise NotFound(name)
            return self.contents[name][0][offset:][:size]

        return self._request("read", effect)

    def write(self, name, data):
        self._request("write", lambda: self._put(name, data))

    def create(self, name, data):
        def effect():
            if name in self.contents:
                raise Conflict(name)
            self._put(name, data)

        self._request("create", effect)

    def listing(self, prefix):
        def effect():
            found = [item for item in self.contents.items() if item[0].startswith(f"{prefix}/")]
            return [Listed(name, len(data), "", at) for name, (data, at) in reversed(found)]

        return iter(self._request("list", effect))

    def delete(self, names):
        for name in list(names):
            self._request("delete", lambda name=name: self.contents.pop(name, None))


class InlineThreads:
    """Makes each call on the loop itself, so that the order of events is the test's."""

    async def run(self, call, *arguments):
        await asyncio.sleep(0)
        return call(*arguments)


class BareHead:
    def __init__(self, state, contents, origin="here"):
        self.state = state
        self.folder = state / HEAD_FOLDER
        self.objects = MemoryObjects(contents)
        self.candidate = Candidate(state.name, origin)
        self.store = self.copier = self._task = None

    def take_charge(self):
        self.epoch = Succession(self.objects, self.state, self.candidate).take_charge()
        self.store = Store(self.folder)
        self.store.rows("PRAGMA synchronous = OFF")
        self.shipper = Shipper(self.objects, self.epoch, self.folder / STORE_FILE)
        return self

    def start(self, pace=HURRIED):
        self.take_charge()
        self.copier = Copier(self.store, self.shipper, InlineThreads(), pace)
        self._task = asyncio.create_task(self.copier.run())
        return self

    async def stop(self):
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)
        if self.store:
            self.store.close()
        self.store = self._task = None

    def put(self, key, value=True):
        self.store.shelf("test").put(key, value)

    def keys(self):
        return set(self.store.shelf("test").keys())

    def dump(self):
        """All that the store has, but for its place in the copy."""
        return (
            self.store.rows("SELECT rowid, * FROM rentals"),
            self.store.rows("SELECT * FROM events"),
            self.store.rows("SELECT * FROM shelves WHERE shelf != 'copy' ORDER BY rowid"),
        )


def age(contents, seconds):
    """Make all in a bucket look as if it had been written that much earlier."""
    contents.update({name: (data, at - seconds) for name, (data, at) in contents.items()})


def copy_is_final(objects):
    chain = copies.find_chain(objects)
    return chain is not None and chain.final is not None
