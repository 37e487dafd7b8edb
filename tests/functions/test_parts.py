"""The executor's parts that need no fleet."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayfleet.client.functions import pacing
from rayfleet.client.functions.launching import python_of_image
from rayfleet.client.functions.remote.wire import Kind, Message, Wire

SIZES = st.lists(st.sampled_from([0, 1, 100, 70_000, 300_000]), max_size=3)


class Pipe:
    """One end of a connection that takes only so many bytes at a time."""

    def __init__(self, inward, outward, most):
        self._inward = inward
        self._outward = outward
        self._most = most

    def send(self, data):
        if self._outward:
            raise BlockingIOError
        self._outward.extend(data[: self._most])
        return len(self._outward)

    def recv_into(self, place):
        if not self._inward:
            raise BlockingIOError
        count = min(len(place), len(self._inward))
        place[:count] = self._inward[:count]
        del self._inward[:count]
        return count

    def close(self):
        pass


def connect(one, other, most):
    there, back = bytearray(), bytearray()
    one.attach(Pipe(back, there, most), other.received)
    other.attach(Pipe(there, back, most), one.received)


@settings(max_examples=40)
@given(
    st.lists(SIZES, max_size=6), st.lists(st.tuples(st.integers(0, 5), st.integers(1, 400_000)), max_size=8)
)
def test_each_message_arrives_once_and_in_order_wherever_connections_break(sizes, connections):
    sender, receiver = Wire(resumable=True), Wire(resumable=True)
    sent = [
        Message(Kind.CALL, number, [bytes([number + index]) * size for index, size in enumerate(each)])
        for number, each in enumerate(sizes)
    ]
    for message in sent:
        sender.put(message)

    for turns, most in [*connections, (20, 2**20), (60, 2**20)]:
        connect(sender, receiver, most)
        for _ in range(turns):
            receiver.read()
            sender.read()
            sender.flush()  # last, so that these bytes are lost with the connection
            receiver.flush()

    assert receiver.take() == sent


def test_what_was_acknowledged_is_forgotten():
    sender, receiver = Wire(resumable=True), Wire(resumable=True)
    connect(sender, receiver, 2**20)
    sender.put(Message(Kind.RESULT, 1, [bytes(400_000)]))
    for _ in range(4):
        sender.flush()
        receiver.read()
        receiver.flush()
        sender.read()
    assert not sender.can_resume_at(400_000)


@pytest.mark.parametrize(
    ("load", "started"),
    [
        (pacing.Load(queued=100, busy=0, free=0, room=8, seconds=None), 8),
        (pacing.Load(queued=3, busy=0, free=2, room=6, seconds=None), 1),
        (pacing.Load(queued=1, busy=0, free=0, room=8, seconds=0.001), 1),
        (pacing.Load(queued=500, busy=1, free=0, room=7, seconds=0.001), 0),
        (pacing.Load(queued=2, busy=1, free=0, room=7, seconds=60), 2),
        (pacing.Load(queued=1, busy=1, free=3, room=4, seconds=60), 0),
    ],
)
def test_workers_start_for_a_backlog_that_would_outlast_their_start(load, started):
    assert pacing.workers_to_start(load) == started


def test_only_short_calls_are_sent_ahead_and_more_over_a_slow_network():
    near, far = pacing.hold_seconds(0.0002), pacing.hold_seconds(0.1)
    assert pacing.calls_at_a_worker(near, None, unfinished=1000, workers=2) == 1
    assert pacing.calls_at_a_worker(far, 5.0, unfinished=1000, workers=2) == 1
    assert pacing.calls_at_a_worker(near, 0.01, unfinished=1000, workers=2) == 3
    assert pacing.calls_at_a_worker(far, 0.011, unfinished=1000, workers=2) == 10
    assert pacing.calls_at_a_worker(far, 0.0, unfinished=10, workers=2) == 5


@pytest.mark.parametrize(
    ("image", "python"),
    [
        ("python:3.12-slim", "3.12"),
        ("docker.io/library/python:3.9.18@sha256:0a", "3.9"),
        ("ghcr.io/astral-sh/uv:python3.13-bookworm", "3.13"),
        ("rayproject/ray:2.9.0-py310-gpu", "3.10"),
        ("quay.io/jupyter/base-notebook:python-3.11", "3.11"),
        ("rocm/pytorch:rocm6.2_ubuntu22.04_py3.10_pytorch_release_2.3.0", "3.10"),
        ("nvcr.io/nvidia/pytorch:24.01-py3", None),
        ("python:3-slim", None),
        ("python:3000/team/model", None),
        ("team/numpy:3.12", None),
        ("team/model:numpy3.2", None),
        ("team/my-python:3.2", None),
    ],
)
def test_an_images_python_is_told_only_where_its_name_says_it(image, python):
    assert python_of_image(image) == python
