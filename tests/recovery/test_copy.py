"""The store's copy and its restore, on a bucket in memory."""

import asyncio
import functools
import gzip
import itertools
import random
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rayfleet.errors import NewerFormat, StoreError, Unavailable
from rayfleet.protocol import copies, epochs
from rayfleet.protocol.epochs import Tenure
from rayfleet_actors.head.recovery import fetching, succession
from rayfleet_actors.head.recovery.shipping import Superseded
from rayfleet_actors.head.store import copying, migrations
from rayfleet_actors.head.store.database import STORE_FILE, Store
from rayfleet_actors.head.store.journal import Journal
from rigs.heads import HURRIED, BareHead, MemoryObjects, age, copy_is_final

NO_NEW_WHOLE = replace(HURRIED, most_changes=1000)
IMPATIENT = replace(HURRIED, barrier=0.02)


class World:
    def __init__(self, folder):
        self.contents = {}
        self.heads = []
        self._folder = folder

    def head(self, **options):
        self.heads.append(BareHead(self._folder / f"head-{len(self.heads)}", self.contents, **options))
        return self.heads[-1]

    async def head_with(self, *keys, pace=NO_NEW_WHOLE):
        """A running head whose copy has a whole, and then one part for each key."""
        head = self.head().start(pace)
        await head.copier.copied()
        for key in keys:
            head.put(key)
            await head.copier.copied()
        return head

    def names(self, ending):
        return sorted(name for name in self.contents if name.endswith(ending))


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


def on_a_loop(test):
    async def run(world, **arguments):
        try:
            await test(world, **arguments)
        finally:
            for head in world.heads:
                await head.stop()

    return functools.wraps(test)(lambda **arguments: asyncio.run(run(**arguments)))


async def is_acknowledged(head):
    """Ask for the barrier, and give up as soon as it meets a failure."""
    barrier = asyncio.ensure_future(head.copier.copied())
    while not (barrier.done() or head.objects.is_cut):
        await asyncio.sleep(0)
    barrier.cancel()
    (outcome,) = await asyncio.gather(barrier, return_exceptions=True)
    return outcome is None


def change_something(store, chance):
    value = chance.choice([None, 7, -(2**62), 0.1, "naïve \0 text", b"\xff\x00", float("inf")])
    statements = [
        ("INSERT INTO rentals VALUES ('node', 'type', ?, 0, 0, 1, NULL)", (value,)),
        ("UPDATE rentals SET price = ? WHERE rowid = ?", (value, chance.randint(1, 5))),
        ("DELETE FROM rentals WHERE rowid = ?", (chance.randint(1, 5),)),
        ("INSERT INTO events (at, type, subject, data) VALUES (0, 'a', 'b', ?)", (chance.random(),)),
        ("INSERT INTO rentals VALUES (NULL, NULL, NULL, NULL, NULL, NULL, NULL)", ()),  # is refused
    ]
    with suppress(KeyError), store.transaction():
        for sql, values in chance.choices(statements, k=chance.randint(1, 4)):
            with suppress(StoreError):
                chance.choice([store.write, store.rows])(sql, values)
        if chance.random() < 0.2:
            raise KeyError("rolls the transaction back")


def start_despite_kills(head, chance):
    while True:
        head.objects.mend()
        head.objects.cut_after(chance.randint(0, 60))
        with suppress(Unavailable):
            return head.start()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
@on_a_loop
async def test_however_heads_are_killed_the_next_has_a_past_state_with_all_that_was_acknowledged(world, seed):
    chance = random.Random(seed)
    head = start_despite_kills(world.head(), chance)
    past = [head.dump()]  # the states that a restore may give
    for _ in range(60):
        change_something(head.store, chance)
        past.append(head.dump())
        for _ in range(chance.randint(0, 6)):
            await asyncio.sleep(0)
        if chance.random() < 0.05:
            head.store.journal.give_up()
        if chance.random() < 0.4 and await is_acknowledged(head):
            past = past[-1:]
        if head.objects.is_cut:
            await head.stop()
            disk_is_lost = chance.random() < 0.5
            head = start_despite_kills(world.head() if disk_is_lost else head, chance)
            assert head.dump() in (past if disk_is_lost else past[-1:])
            past.append(head.dump())


@pytest.mark.slow
@pytest.mark.parametrize("step", range(40))
@on_a_loop
async def test_at_whichever_step_a_successor_appears_it_has_all_that_the_old_head_acknowledges(world, step):
    old = await world.head_with(pace=HURRIED)
    new = world.head()
    steps = itertools.count()
    old.objects.on_step = lambda: next(steps) == step and new.take_charge()

    acknowledged = set()
    with pytest.raises(Unavailable, match="replaced by head-1"):
        for key in map(str, itertools.count()):
            old.put(key)
            await old.copier.copied()
            acknowledged.add(key)

    assert acknowledged <= new.keys()


@pytest.mark.slow
@pytest.mark.parametrize("step", range(14))
@on_a_loop
async def test_an_old_head_that_ships_at_any_step_of_a_restore_is_refused_or_restored(world, step):
    old = await world.head_with("early")
    await old.stop()
    old.take_charge().store.journal = Journal()
    acknowledged = {"early"}
    steps = itertools.count()

    def ship_and_tidy_up():
        old.put("late")
        with suppress(Superseded):
            old.shipper.drop_covered(old.shipper.ship_whole())
            acknowledged.add("late")

    new = world.head()
    new.objects.on_step = lambda: next(steps) == step and ship_and_tidy_up()

    assert acknowledged <= new.take_charge().keys()
    assert next(steps) > step


@on_a_loop
async def test_an_idle_head_notices_its_successor_and_then_asks_nothing_more_of_the_bucket(world):
    old = await world.head_with("a")
    world.head().take_charge()

    assert "replaced by head-1" in await old.copier.superseded
    old.objects.requests.clear()
    old.put("b")
    with pytest.raises(Unavailable, match="replaced by head-1"):
        await old.copier.copied()
    assert old.objects.requests == []


@on_a_loop
async def test_statements_that_change_no_row_are_not_shipped(world):
    head = await world.head_with("a")
    head.objects.requests.clear()

    head.store.shelf("test").delete("absent")
    await head.copier.copied()

    assert set(head.objects.requests) == {"read"}


@on_a_loop
async def test_a_new_whole_replaces_all_that_it_covers_also_of_earlier_heads(world):
    await (await world.head_with("a", "b")).stop()

    head = await world.head_with(*"cdefghijkl", pace=HURRIED)
    while len(world.names(".whole")) > 1:
        await asyncio.sleep(0)

    assert {part.epoch for part in copies.list_parts(head.objects)} == {2}
    assert len(world.names(".changes")) < 10
    assert world.head().take_charge().keys() == set("abcdefghijkl")


@on_a_loop
async def test_a_long_outage_takes_bounded_memory_and_is_made_up_for(world):
    head = await world.head_with(pace=IMPATIENT)
    head.objects.is_cut = True

    for number in range(40):
        head.put("large", f"{number:{2**20}}")
    with pytest.raises(Unavailable, match=r"behind. The connection broke"):
        await head.copier.copied()
    assert not head.store.journal.commits

    head.objects.mend()
    while not await is_acknowledged(head):
        pass
    assert world.head().take_charge().store.shelf("test").get("large").strip() == "39"


@pytest.mark.parametrize("free", [0, 2**40])
@on_a_loop
async def test_a_large_store_is_copied_whether_or_not_the_disk_has_room(world, monkeypatch, free):
    monkeypatch.setattr(copying, "_SMALL_BYTES", 0)
    monkeypatch.setattr(fetching, "_RANGE_BYTES", 100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    head = world.head().start()
    head.put("a")

    await head.copier.copied()

    assert not list(head.folder.glob(".*"))
    assert world.head().take_charge().keys() == {"a"}


@on_a_loop
async def test_what_another_process_writes_to_the_store_is_copied_too(world):
    head = await world.head_with("a")
    other = Store(head.folder)
    other.shelf("test").put("b", True)
    other.close()

    await head.copier.copied()

    assert world.head().take_charge().keys() == {"a", "b"}


@on_a_loop
async def test_a_later_release_replays_the_changes_and_then_migrates(world, monkeypatch):
    head = await world.head_with()
    head.store.write("INSERT INTO rentals VALUES ('node', 'type', 1, 0, 0, 1, NULL)")
    await head.copier.copied()

    def add_a_column(db):
        db.execute("ALTER TABLE rentals ADD COLUMN site TEXT DEFAULT 'home'")

    monkeypatch.setattr(migrations, "STEPS", [*migrations.STEPS, add_a_column])

    assert world.head().take_charge().store.rows("SELECT node, site FROM rentals") == [("node", "home")]


@pytest.mark.parametrize("ending", [".whole", ".changes"])
@on_a_loop
async def test_a_copy_of_a_newer_format_is_refused(world, ending):
    await (await world.head_with("a")).stop()
    world.contents[world.names(ending)[0]] = gzip.compress(b'{"format": 2}\n'), time.time()
    new = world.head()

    with pytest.raises(NewerFormat, match="Install the newer rayfleet"):
        new.take_charge()
    assert not (new.folder / STORE_FILE).exists()


@pytest.mark.parametrize("ending", [".whole", ".changes"])
@pytest.mark.parametrize("harm", ["missing", "cut short"])
@on_a_loop
async def test_a_copy_with_a_hole_is_refused_as_the_hole_may_have_revoked_a_token(world, ending, harm):
    await (await world.head_with("a", "b")).stop()
    name = world.names(ending)[0]
    data, at = world.contents.pop(name)
    if harm == "cut short":
        world.contents[name] = data[:-9], at
    new = world.head()

    with pytest.raises(StoreError, match="copy in s3://memory/fleet/demo/copy is damaged"):
        new.take_charge()
    assert not (new.folder / STORE_FILE).exists()


@on_a_loop
async def test_without_the_bucket_a_new_head_does_not_start_but_a_restarted_one_does(world):
    old = await world.head_with("a")
    await old.stop()
    new = world.head()
    old.objects.is_cut = new.objects.is_cut = True

    with pytest.raises(Unavailable, match=r"until it has read the copy.*The connection broke"):
        new.take_charge()
    assert not (new.folder / STORE_FILE).exists()
    assert old.take_charge().keys() == {"a"}


@on_a_loop
async def test_event_numbers_are_not_reused_even_after_a_head_that_copied_nothing(world):
    def next_number(head):
        return head.store.write("INSERT INTO events (at, type, subject, data) VALUES (0, 'a', 'b', '{}')")

    first = await world.head_with()
    first.objects.is_cut = True

    numbers = [next_number(head) for head in (first, world.head().take_charge(), world.head().take_charge())]

    assert numbers == [1, 10**9 + 1, 2 * 10**9 + 1]


async def with_backup_of(old, world):
    await old.stop()
    new = world.head()
    shutil.copytree(old.folder, new.folder)
    return new


@on_a_loop
async def test_a_backup_that_is_ahead_of_the_copy_is_kept(world):
    old = await world.head_with("copied")
    old.objects.is_cut = True
    old.put("only in the backup")

    new = await with_backup_of(old, world)

    assert new.take_charge().keys() == {"copied", "only in the backup"}


@on_a_loop
async def test_a_backup_that_is_behind_the_copy_is_set_aside(world):
    old = await world.head_with("a")
    new = await with_backup_of(old, world)
    old.start().put("b")
    await old.copier.copied()

    assert new.take_charge().keys() == {"a", "b"}
    assert (new.folder / "fleet.db.before-epoch-2").exists()


def run_up(head):
    Tenure.read(head.state, str(head.objects)).refused(None).write(head.state)
    return head.take_charge()


@on_a_loop
async def test_a_head_whose_disk_was_rolled_back_does_not_overwrite_the_copy(world, tmp_path):
    head = await world.head_with("a")
    await head.stop()
    shutil.copytree(head.folder, tmp_path / "earlier")
    head.start().put("b")
    await head.copier.copied()
    await head.stop()
    shutil.rmtree(head.folder)
    shutil.copytree(tmp_path / "earlier", head.folder)
    head.objects.is_cut = True
    head.start().put("c")
    before = dict(world.contents)

    head.objects.mend()

    assert "older than its copy" in await head.copier.superseded
    assert world.contents == before
    await head.stop()
    assert run_up(head).keys() == {"a", "b"}


@on_a_loop
async def test_an_old_head_takes_over_again_only_on_request_and_from_a_silent_head(world, monkeypatch):
    old = await world.head_with("a")
    old.objects.is_cut = True
    old.put("never copied")
    await old.stop()
    old.objects.mend()
    await (await world.head_with("b")).stop()

    with pytest.raises(Superseded, match="replaced by head-1"):
        old.take_charge()
    with pytest.raises(Superseded, match=r"run `rayfleet up` again in 1[78]\d s"):
        run_up(old)
    monkeypatch.setattr(succession, "SILENCE_SECONDS", 0)
    with pytest.raises(Superseded):
        old.take_charge()

    assert run_up(old).keys() == {"a", "b"}


@on_a_loop
async def test_another_cluster_of_the_same_name_is_told_so_and_fences_nobody(world):
    head = await world.head_with("a")

    with pytest.raises(Superseded, match=r"Another cluster of this name.*its head is head-0"):
        world.head(origin="elsewhere").take_charge()

    await head.copier.copied()


@on_a_loop
async def test_a_head_with_a_history_of_its_own_does_not_replace_anothers_copy(world):
    await (await world.head_with("a")).stop()
    age(world.contents, 3600)
    stranger = world.head()
    store = Store(stranger.folder)
    store.write("INSERT INTO events (at, type, subject, data) VALUES (?, 'a', 'b', '{}')", (time.time(),))
    store.close()

    with pytest.raises(Superseded, match=r"another history.*another prefix"):
        stranger.take_charge()
    assert epochs.latest(stranger.objects).head == "head-0"


@on_a_loop
async def test_a_final_copy_is_restored_with_nothing_rented_until_a_commit_voids_the_mark(world, tmp_path):
    old = await world.head_with()
    old.store.write("INSERT INTO rentals VALUES ('node', 'type', 1, 0, 0, 1, NULL)")
    await old.copier.copied()

    copies.mark_final(MemoryObjects(world.contents), at=1234)
    elsewhere = BareHead(tmp_path / "teammate", dict(world.contents), origin="another token").take_charge()
    assert elsewhere.store.rows("SELECT open, seen_at FROM rentals") == [(0, 1234)]
    await elsewhere.stop()

    old.put("it goes on")
    await old.copier.copied()
    assert not copy_is_final(old.objects)


@on_a_loop
async def test_fetching_the_store_fences_nobody(world, tmp_path):
    head = await world.head_with("a")
    bucket = MemoryObjects(world.contents)

    fetching.fetch_chain(bucket, copies.find_chain(bucket), tmp_path)

    assert copying.read_shelf(tmp_path / STORE_FILE, "test") == {"a": True}
    await head.copier.copied()
