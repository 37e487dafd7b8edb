"""The server alone, with asyncssh's client, on what OpenSSH and this machine cannot show."""

import asyncio
import os
import shutil
import socket
from contextlib import asynccontextmanager

import asyncssh
import pytest

from rayfleet_actors.agent.launchers.streams import CommandStream
from rayfleet_actors.agent.ssh import inside
from rayfleet_actors.agent.ssh.deputy import built_deputy
from rayfleet_actors.agent.ssh.server import SshStream
from rayfleet_actors.protocol.messages import StreamData
from rayfleet_actors.waiting import cancel_all
from rigs.needs import need
from rigs.openssh import need_openssh

pytestmark = pytest.mark.slow


class InFolder:
    """Stands for an attempt that runs its commands in a folder, and its deputy under an emulator."""

    def __init__(self, folder, emulator):
        self._folder = folder
        self._emulator = emulator

    async def exec(self, command, terminal, env):
        return await CommandStream.start([self._emulator, *command], os.environ, self._folder)


class Flood:
    """Stands for an attempt, and for its one command, whose output is always ready."""

    given = 0
    is_closed = False

    async def exec(self, command, terminal, env):
        return self

    async def read(self):
        await asyncio.sleep(0)
        self.given += 2**18
        return StreamData(out=b"\n" * 2**18)

    async def write(self, data):
        pass

    async def close(self):
        self.is_closed = True


@asynccontextmanager
async def connected(attempt, deputy="deputy", **options):
    """Yields a client, and the task that carries the server's bytes to it."""
    stream = SshStream(lambda: attempt, deputy)
    await stream.start()
    near, far = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=far)

    async def inward():
        while data := await reader.read(2**18):
            await stream.write(data)

    async def outward():
        while not (piece := await stream.read()).closed:
            writer.write(piece.out)

    carriers = [asyncio.create_task(inward()), asyncio.create_task(outward())]
    keyless = {"known_hosts": None, "config": None, "client_keys": None, "agent_path": None}
    client = await asyncssh.connect("action", sock=near, **keyless, **options)
    try:
        yield client, carriers[1]
    finally:
        await cancel_all(carriers)
        await stream.close()
        client.abort()
        writer.close()


def test_a_client_with_a_huge_window_that_stops_reading_does_not_fill_the_agents_memory():
    flood = Flood()

    async def stall():
        async with connected(flood, window=2**31) as (client, carrier):
            await client.create_process("flood", encoding=None)
            carrier.cancel()
            before = flood.given
            for _ in range(1000):  # turns of the loop, in each of which the command could give more
                await asyncio.sleep(0)
            return flood.given - before

    assert asyncio.run(stall()) < 2**24
    assert flood.is_closed


def test_a_channel_beyond_the_limit_is_refused_with_the_cause(monkeypatch):
    monkeypatch.setattr(inside, "MOST_PROGRAMS", 1)

    async def second_session():
        async with connected(Flood()) as (client, _):
            await client.create_process("flood", encoding=None)
            return await client.run("true")

    refused = asyncio.run(second_session())

    assert refused.exit_status == 255
    assert "at most 1 channels" in refused.stderr


def test_the_deputy_for_arm_runs_commands_serves_files_and_forwards(tmp_path):
    need(shutil.which("qemu-aarch64"), "apt-get install qemu-user")
    need_openssh()
    (tmp_path / "work").mkdir()

    async def echo(reader, writer):
        writer.write(await reader.read())
        writer.close()

    async def use_it():
        attempt = InFolder(tmp_path / "work", "qemu-aarch64")
        async with connected(attempt, str(built_deputy("aarch64"))) as (client, _):
            done = await client.run("mkdir out; printf weights > out/model; echo said >&2; exit 3")
            assert (done.exit_status, done.stderr) == (3, "said\n")

            async with client.start_sftp_client() as files:
                assert (await files.stat("out/model")).size == 7
                await files.get("out/model", tmp_path / "model")

            async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
                reader, writer = await client.open_connection(*server.sockets[0].getsockname())
                writer.write(b"there and back")
                writer.write_eof()
                assert await reader.read() == b"there and back"

    asyncio.run(use_it())

    assert (tmp_path / "model").read_text() == "weights"
