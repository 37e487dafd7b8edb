"""The agent's actor, as Ray would send it, on a node of this release and on one of the first."""

import asyncio
import os
import pickle
import subprocess
import sys
from contextlib import contextmanager

import pytest
import ray.cloudpickle

from rayfleet.specs.action import ActionSpec
from rayfleet.specs.settings import FleetSettings
from rayfleet_actors.agent.teardown import teardown
from rayfleet_actors.protocol.calls import Caller
from rayfleet_actors.protocol.messages import (
    AgentConfig,
    AttemptKey,
    Launch,
    Orders,
    RemoteAgent,
    StaleSession,
)
from rayfleet_actors.protocol.plain import plain
from rayfleet_actors.protocol.versions import (
    AGENT_ABILITIES,
    FIRST_RELEASE_ABILITIES,
    PROTOCOL,
    SCHEDULER_GREETING,
    Greeting,
)
from rayfleet_actors.ray.calls import portable_agent_class
from rigs import first_release
from rigs.agent import SIMULATED

pytestmark = pytest.mark.slow

SETTINGS = FleetSettings.parse({})
KEY = AttemptKey("greet", 1)

# Stands for Ray's worker: it unpickles the actor's class, and passes calls to it.
WORKER = """
import asyncio, pickle, sys

async def serve():
    actor_class, config = pickle.load(sys.stdin.buffer)
    actor = actor_class.__new__(actor_class)
    await actor.__init__(config)
    while call := await asyncio.to_thread(pickle.load, sys.stdin.buffer):
        pickle.dump(await actor.request(*call), sys.stdout.buffer)
        sys.stdout.flush()

asyncio.run(serve())
"""


def from_a_later_release(message):
    """Add fields that no release has yet, at each depth that a later one may."""
    if isinstance(message, list):
        return [from_a_later_release(item) for item in message]
    if not isinstance(message, dict):
        return message
    later = {key: from_a_later_release(value) for key, value in message.items()}
    for section in later.keys() & {"settings", "retention", "node_type", "orders", "spec", "submitter"}:
        later[section]["not_invented_yet"] = True
    return later


@contextmanager
def agent_in_a_worker(state, environment):
    config = AgentConfig("test", "node-1", SIMULATED, FleetSettings.parse({"retention": {"age": "1d"}}), True)
    worker = subprocess.Popen(
        [sys.executable, "-c", WORKER],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=state,
        env={**os.environ, "RAYFLEET_STATE_DIR": str(state), **environment},
    )

    def write(value):
        worker.stdin.write(ray.cloudpickle.dumps(value))
        worker.stdin.flush()

    async def send(method, arguments):
        write((method, from_a_later_release(arguments)))
        return pickle.load(worker.stdout)

    with worker:
        try:
            write((portable_agent_class(), from_a_later_release(plain(config))))
            yield Caller(RemoteAgent, send), config
        finally:
            worker.kill()
    assert teardown(state) == []


async def run_to_its_end(agent, command):
    spec = ActionSpec.parse({"command": command})
    await agent.apply("session", Orders([Launch(KEY, spec, [], 1.0)]))
    log = b""
    while True:
        report = await agent.poll("session", 10)
        log += b"".join(chunk.data for chunk in report.logs)
        for status in report.attempts:
            if status.phase == "ended":
                return status.exit_code, log


@pytest.mark.parametrize("protocol", [1, PROTOCOL])
def test_an_agent_of_either_release_obeys_a_later_head(tmp_path, protocol):
    environment = {"PYTHONPATH": first_release.python_path()} if protocol == 1 else {}
    abilities = FIRST_RELEASE_ABILITIES if protocol == 1 else AGENT_ABILITIES

    async def converse(agent, config):
        assert await agent.greet(SCHEDULER_GREETING) == Greeting(protocol, abilities)
        node = (await agent.attach("session", {})).node
        assert (node.protocol, node.problem, len(node.cards)) == (protocol, None, 2)
        assert await run_to_its_end(agent, "echo hello; exit 3") == (3, b"hello\n")
        with pytest.raises(StaleSession):
            await agent.poll("an older session", 0)
        assert not await agent.is_outdated(config.settings)
        assert await agent.is_outdated(SETTINGS)

    with agent_in_a_worker(tmp_path, environment) as (agent, config):
        asyncio.run(converse(agent, config))


def test_an_agent_closes_its_node_to_a_head_that_lacks_what_it_needs(tmp_path):
    async def converse(agent):
        await agent.greet(Greeting(PROTOCOL, ("code",)))
        return (await agent.attach("session", {})).node.problem

    with agent_in_a_worker(tmp_path, {}) as (agent, _):
        problem = asyncio.run(converse(agent))

    assert "lacks data, outputs" in problem
    assert "rayfleet up" in problem
