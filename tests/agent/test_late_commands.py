"""A command that is started beside an attempt just as that ends."""

import asyncio

import pytest

from rayfleet.errors import Conflict
from rayfleet.protocol.terminals import Terminal
from rayfleet_actors.agent.launchers import process


@pytest.mark.parametrize("terminal", [None, Terminal()], ids=["plain", "terminal"])
def test_it_is_gone_before_the_slice_is_free_though_it_has_not_yet_joined(node, monkeypatch, terminal):
    monkeypatch.setattr(process, "joining", lambda command, tag, cgroup: command)  # as if it took long
    key = node.launch(["sleep", "600"])
    node.running(key)
    running = node.agent._attempts[key].running
    command = node.call(running.exec(["sleep", "600"], terminal))

    try:
        node.stop(key)

        assert node.call(asyncio.wait_for(command.read(), 10)).closed
        with pytest.raises(Conflict, match="is not running"):
            node.call(running.exec(["true"], terminal))
    finally:
        node.call(command.close())
