"""A scheduler that cannot start closes all that it opened, says why, and starts once it can."""

import asyncio
import socket
import threading
from functools import partial

import httpx
import psutil
import pytest

from rayfleet.errors import StoreError, Unavailable
from rayfleet_actors.head import startup
from rayfleet_actors.head.assembly import assemble
from rigs.fleet import InProcessFleet, free_port
from rigs.waiting import until

pytestmark = pytest.mark.slow

PARTS = [
    "runtime.Store",
    "runtime.Secrets",
    "runtime.Storeroom",
    "runtime.Library",
    "runtime.Scheduler",
    "runtime.certificate",
    "runtime.Tokens",
    "publishing.Producer",
    "publishing.Webhook",
    "pools.kubernetes.teardown.prepare",
    "pools.kubernetes.assembly.Services",
    "services.pools.Controller",
    "api.server.Metrics",
    "access.tls.Certificate.server_context",
    "api.listeners.Listeners.serve",
    "runtime.Runtime.start",
]


@pytest.fixture
def rig(tmp_path):
    """A fleet with every part, not started. Nothing listens where its Kafka and webhook should be."""
    nowhere = f"127.0.0.1:{free_port()}"
    settings = {
        "listen": f"127.0.0.1:{free_port()}",
        "kafka": {"bootstrap_servers": nowhere, "api_version": "2.3", "delivery_timeout": "1s"},
        "webhook": {"url": f"http://{nowhere}"},
        "kubernetes": {"kubeconfig": str(tmp_path / "absent")},
    }
    rig = InProcessFleet(tmp_path, fleet=settings)
    rig.assemble = partial(assemble, rig.config, rig.state, rig, rig.port, rig.token, rig.gateway)
    yield rig
    rig.loop.close()


def fail(monkeypatch, part, error):
    def raise_it(*_, **__):
        raise error

    monkeypatch.setattr(f"rayfleet_actors.head.{part}", raise_it)


def left_open(rig):
    process, ports = psutil.Process(), (rig.port, rig.config.settings.listen.port)
    files = [file.path for file in process.open_files() if file.path.startswith(str(rig.state))]
    listening = [each.laddr for each in process.net_connections() if each.status == "LISTEN"]
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    return [*files, *(address for address in listening if address.port in ports), *tasks]


async def ask(rig):
    headers = {"authorization": f"Bearer {rig.token}"}
    async with httpx.AsyncClient(trust_env=False, verify=False, headers=headers, timeout=60) as client:
        while True:
            try:
                return await client.post(f"{rig.url}/v1/wait", json={"ids": []})
            except httpx.TransportError:  # between two tries
                await asyncio.sleep(0.01)


@pytest.mark.parametrize("part", PARTS)
def test_whichever_part_fails_all_is_closed_and_its_own_error_is_raised(rig, monkeypatch, part):
    threads = set(threading.enumerate())
    fail(monkeypatch, part, RuntimeError(part))

    async def start():
        # The traceback keeps the collector from closing what was left open.
        with pytest.raises(RuntimeError) as raised:
            await rig.assemble()
        assert (str(raised.value), left_open(rig)) == (part, [])

    asyncio.run(start())
    until(lambda: set(threading.enumerate()) <= threads, "the parts' threads to end")


def test_a_port_that_is_taken_is_named_and_the_other_is_freed(rig):
    async def start():
        with socket.create_server(("127.0.0.1", rig.port)):
            starting = startup.Startup(rig.assemble, rig.port)
            assert f"cannot listen on 127.0.0.1 port {rig.port}" in await starting.problem()
            await starting.close()
        assert left_open(rig) == []

    asyncio.run(start())


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (StoreError("The disk is full."), "The disk is full."),
        (KeyError("spec"), "The scheduler cannot start: KeyError('spec')"),
    ],
)
def test_every_try_gives_the_true_cause_until_the_scheduler_can_start(rig, monkeypatch, error, cause):
    monkeypatch.setattr(startup, "_RETRY_SECONDS", 0.1)
    tries = []

    async def counted():
        tries.append(None)
        return await rig.assemble()

    async def start():
        with monkeypatch.context() as fault:
            fail(fault, "services.pools.Controller", error)
            starting = startup.Startup(counted, rig.port)
            assert await starting.problem() == cause
            while len(tries) < 3:
                response = await ask(rig)
                assert (response.status_code, response.json()["message"]) == (503, cause)
            status, _, body = await starting.http("GET", "/v1/nodes", {}, b"")
            assert (status, body) == (503, response.content)
            with pytest.raises(Unavailable) as raised:
                await starting.assembly()
            assert str(raised.value) == cause

        while await starting.problem():
            await asyncio.sleep(0.01)
        assert (await ask(rig)).status_code == 200
        assert (await starting.http("GET", "/v1/nodes", {}, b""))[0] == 200
        assert (await starting.assembly()).runtime.config == rig.config
        await starting.close()
        assert left_open(rig) == []

    asyncio.run(start())
