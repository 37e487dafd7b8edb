import itertools
import os
import resource
import signal
import subprocess
from contextlib import ExitStack, suppress

import pytest

from rayfleet.protocol.catalog import CardOffer, NodeType
from rayfleet.specs.settings import FleetSettings
from rayfleet_actors.agent.supervisor.family import TAG_LIMIT, Families, tag_of
from rayfleet_actors.agent.tracker import Tracker
from rayfleet_actors.protocol.messages import AgentConfig
from rigs.nvml import FakeNvml


@pytest.fixture
def exits(monkeypatch):
    monkeypatch.delenv("GPUS", raising=False)
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def driver(exits, tmp_path):
    return lambda *cards, **options: exits.enter_context(FakeNvml(tmp_path, cards or None, **options))


@pytest.fixture
def config():
    def make(cards=0, *, node="node-1", local=False, simulated=False, **settings):
        kind = NodeType("gpu", 48, 4096, (CardOffer("T4", 16384),) * cards, simulated=simulated)
        roomy = {"disk_threshold": 1, "memory_threshold": 1}
        return AgentConfig("test", node, kind, FleetSettings.parse(roomy | settings.get("fleet", {})), local)

    return make


@pytest.fixture
def mark():
    return os.urandom(8).hex()


@pytest.fixture
def track(exits, config, mark, tmp_path):
    def make(*arguments, injected=None, **options):
        tracker = Tracker(
            config(*arguments, **options), [tmp_path], families=Families(mark), **injected or {}
        )
        exits.callback(tracker.close)
        return tracker

    return make


@pytest.fixture
def spawn(exits, mark):
    """Each process leads a session and bears a `tag`, as an action does, and ends when its input closes."""
    numbers = itertools.count()

    def start(*command, env=None, tag=None):
        tag = tag or tag_of(mark, f"attempt.{next(numbers)}")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        limit = resource.getrlimit(TAG_LIMIT)
        resource.setrlimit(TAG_LIMIT, (tag, limit[1]))
        try:
            process = subprocess.Popen(
                command or ["cat"], env=os.environ | (env or {}), start_new_session=True, **pipes
            )
        finally:
            resource.setrlimit(TAG_LIMIT, limit)
        process.tag = tag
        exits.enter_context(process)

        @exits.callback
        def end():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        return process

    return start
