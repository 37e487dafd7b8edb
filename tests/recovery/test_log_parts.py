"""A log's parts in the bucket."""

import random
from contextlib import suppress

import pytest

from rayfleet.errors import Unavailable
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.recovery import log_parts
from rayfleet_actors.protocol.messages import AttemptKey
from rigs.heads import MemoryObjects

KEY = AttemptKey("train", 1)
PLACINGS = {KEY: 1000.5}


def parts_in(objects):
    return log_parts.by_attempt(log_parts.listing(objects), PLACINGS).get(KEY, [])


def ship(objects, logs):
    unneeded = log_parts.extend(objects, logs, KEY, PLACINGS[KEY], parts_in(objects))
    objects.delete(part.name for part in unneeded)


@pytest.mark.parametrize("seed", range(4))
def test_a_growing_log_comes_back_whole_in_few_parts_despite_kills(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(log_parts, "_MOST_BYTES", 800)
    monkeypatch.setattr(log_parts, "_SMALL_BYTES", 300)
    chance = random.Random(seed)
    objects = MemoryObjects({})
    logs = Logs(tmp_path / "old", most_bytes=2000)
    written = b""
    for _ in range(100):
        data = chance.randbytes(chance.choice([1, 10, 10, 10, 30, 30, 900 * (seed % 2) + 1]))
        logs.append(KEY, len(written), data)
        written += data
        objects.cut_after(chance.randint(0, 40))
        with suppress(Unavailable):
            ship(objects, logs)
        objects.mend()
    logs.append(KEY, len(written), b"end")
    ship(objects, logs)

    restored = Logs(tmp_path / "new", most_bytes=10**6)
    for part in parts_in(objects):
        restored.append(KEY, part.start, log_parts.read(objects, part))
    first_kept, kept = logs.read(KEY, 0, 10**6)
    assert restored.read(KEY, first_kept, 10**6) == (first_kept, kept)
    assert len(objects.contents) < 50
    assert all(part.end > first_kept for part in parts_in(objects))


def test_only_new_bytes_are_shipped(tmp_path):
    objects = MemoryObjects({})
    logs = Logs(tmp_path, most_bytes=2**20)

    for offset, data in ((0, b"first"), (5, b""), (5, b"second")):
        logs.append(KEY, offset, data)
        ship(objects, logs)

    assert [log_parts.read(objects, part) for part in parts_in(objects)] == [b"first", b"second"]
    assert objects.requests.count("write") == 2


def test_the_log_of_an_earlier_action_with_the_same_id_is_not_taken_for_this_ones(tmp_path):
    objects = MemoryObjects({})
    logs = Logs(tmp_path, most_bytes=2**20)
    logs.append(KEY, 0, b"earlier")
    ship(objects, logs)

    assert log_parts.actions_that_differ(objects, logs, PLACINGS) == []
    assert log_parts.by_attempt(log_parts.listing(objects), {KEY: 2000.0}) == {}
    assert log_parts.actions_that_differ(objects, logs, {}) == ["train"]
