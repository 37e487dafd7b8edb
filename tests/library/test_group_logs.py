"""Reading a member's log in whole lines."""

import random
from itertools import pairwise

import pytest

from rayfleet.protocol.lines import lines_of
from rayfleet_actors.head.artifacts.group_logs import MemberLog
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.store.families import Member
from rayfleet_actors.protocol.messages import AttemptKey

FIRST = AttemptKey("a", 1)


@pytest.fixture
def logs(tmp_path):
    return Logs(tmp_path, 2**24)


def read_on(logs, position=None, attempt=1, has_ended=False, tail=None):
    log = MemberLog(logs, Member("a", "rank 0", attempt, has_ended), position, tail)
    lines = []
    while log.has_more:
        lines += log.read(follow=True)
    return lines, log.position


@pytest.mark.parametrize("seed", range(10))
def test_the_lines_are_the_same_wherever_the_writes_end(logs, seed):
    dice = random.Random(seed)
    words = [b"step", "\u00e9\u4e16".encode(), b"\n", b"\r\n", b"\rbar", b"x" * 3000]
    whole = b"".join(dice.choices(words, k=300))
    cuts = [0, *sorted(dice.sample(range(len(whole)), 12)), len(whole)]
    lines = []
    position = None
    for start, end in pairwise(cuts):
        logs.append(FIRST, start, whole[start:end])
        more, position = read_on(logs, position, has_ended=end == len(whole))
        lines += more

    assert lines == list(lines_of([whole]))


def test_one_attempt_follows_another_and_a_tail_begins_in_the_latest(logs):
    logs.append(FIRST, 0, b"one\ncut sho")
    logs.append(AttemptKey("a", 3), 0, b"two\nthree\n")

    assert read_on(logs, attempt=3)[0] == ["one", "cut sho", "two", "three"]
    assert read_on(logs, attempt=3, tail=1)[0] == ["three"]


def test_a_line_without_an_end_is_not_held_back_for_ever(logs):
    logs.append(FIRST, 0, b"x" * 100_000)

    lines, _ = read_on(logs)

    assert sum(map(len, lines)) > 100_000 - 2**15


def test_a_gap_is_named_once(logs):
    logs.append(FIRST, 0, b"before\n")
    logs.append(FIRST, 100, b"aft")

    lines, position = read_on(logs)
    logs.append(FIRST, 103, b"er\n")

    assert lines == ["before", "[rayfleet: 93 bytes of this log were dropped]"]
    assert read_on(logs, position)[0] == ["after"]
