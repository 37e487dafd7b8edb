"""Closing a command's stream ends its processes, and nobody else's."""

import asyncio
import os
import subprocess
from contextlib import suppress

import psutil

from rayfleet_actors.agent.launchers.streams import CommandStream
from rigs.waiting import until


async def outlived(command):
    """Give a stream whose first process has exited, and the process that still has its output open."""
    stream = await CommandStream.start(["sh", "-c", f"{command} & echo $!"], os.environ, "/")
    survivor = psutil.Process(int((await stream.read()).out))
    async with asyncio.timeout(60):
        while stream._process.returncode is None:
            await asyncio.sleep(0.01)
    return stream, survivor


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_what_a_command_has_left_in_its_group_ends_with_the_stream():
    async def close():
        stream, survivor = await outlived("sleep 600")
        await stream.close()
        return survivor

    survivor = asyncio.run(close())

    until(lambda: has_ended(survivor))


def test_a_process_that_got_the_id_of_an_exited_command_is_left_alone():
    async def close(reused_id):
        stream, survivor = await outlived("sleep 600")
        stream.pid = stream._process.pid = reused_id
        closing = asyncio.create_task(stream.close())
        await asyncio.sleep(0)
        survivor.kill()
        await closing

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as bystander:
        asyncio.run(close(bystander.pid))

    assert bystander.returncode == 0
