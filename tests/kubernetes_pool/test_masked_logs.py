"""Secrets and progress bars in pods' logs, from a kubelet that answers in pieces of any size."""

import asyncio

import pytest

from rayfleet_actors.head.pools.kubernetes.logs import Cursor, Follower, Place, read_lines
from rayfleet_actors.protocol.messages import AttemptKey

SECRETS = ["first-line\nsecond-line"]
REPLY = (
    b"2030-01-01T12:00:01Z key first-line\n"
    b"2030-01-01T12:00:02Z second-line\n"
    b"2030-01-01T12:00:03Z \r1%\r2%\r3% first-line\n"
    b"2030-01-01T12:00:04Z cut off at second-line"
)


class Kubelet:
    is_crowded = False

    def __init__(self, size):
        self._size = size

    async def stream(self, kind, name, query, silence):
        for start in range(0, len(REPLY), self._size):
            yield REPLY[start : start + self._size]


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_an_actions_log_is_masked_and_whole_when_it_is_read_again(size):
    async def followed():
        has_text = asyncio.Event()
        follower = Follower(Kubelet(size), AttemptKey("a", 1), Place(), 0, has_text.set, SECRETS)
        following = asyncio.create_task(follower.follow("pod"))
        await has_text.wait()
        await follower.finish(following, lambda: True)
        return b"".join(chunk.data for chunk in follower.take(10_000))

    assert asyncio.run(followed()) == b"key ***\n***\n\r1%\r2%\r3% ***\ncut off at ***"


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_services_tail_is_masked_and_counts_redraws(size):
    text, _ = asyncio.run(read_lines(Kubelet(size), "pod", Cursor(), 2, SECRETS))

    assert text == b"2%\r3% ***\n"
