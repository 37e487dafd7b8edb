"""The head's part: how long workers are kept, and who may reach them."""

import socket
from contextlib import contextmanager

import pytest

import rayfleet
from rayfleet.cli.wording import command_of
from rayfleet.client.functions.remote import bootstrap
from rayfleet_actors.head.artifacts.serving import tunnels
from rigs.functions import Gate

pytestmark = pytest.mark.slow
UPGRADE = "GET {} HTTP/1.1\r\nhost: head\r\nconnection: upgrade\r\nupgrade: rayfleet-tunnel\r\n\r\n"


@pytest.fixture(scope="module")
def anns(rig):
    """A pool of the user ann, with one warm worker."""
    fleet = rayfleet.connect(rig.url, token=rig.fleet.create_token("ann")["token"])
    with fleet.executor(1) as pool:
        pool.submit(abs, 1).result()
        yield pool


@contextmanager
def tunnel(rig, path):
    with (
        socket.create_connection(("127.0.0.1", rig.port), 60) as connection,
        connection.makefile("rwb") as file,
    ):
        file.write(UPGRADE.format(path).encode())
        file.flush()
        status = int(file.readline().split()[1])
        while file.readline().strip():
            pass
        yield status, file


def ticket_for(rig, pool):
    return rig.http.post(f"/v1/function-workers/{pool.workers[0].id}/tunnel").json()["url"]


def test_a_listing_names_a_worker_without_its_bootstrap(rig, anns):
    view = rig.http.get(f"/v1/actions/{anns.workers[0].id}").json()

    assert command_of(view) == "(an executor's worker)"


def test_only_its_owner_may_keep_a_worker_or_ask_for_a_tunnel(rig, anns):
    bob = {"authorization": f"Bearer {rig.fleet.create_token('bob')['token']}"}
    for route in ("keep", "tunnel"):
        assert (
            rig.http.post(f"/v1/function-workers/{anns.workers[0].id}/{route}", headers=bob).status_code
            == 403
        )


def test_no_tunnel_leads_to_another_kind_of_action(rig):
    action = rig.fleet.submit("true")
    assert rig.http.post(f"/v1/function-workers/{action.id}/tunnel").status_code == 404


def test_a_ticket_opens_one_tunnel_and_only_for_a_while(rig, anns, monkeypatch):
    ticket = ticket_for(rig, anns)
    monkeypatch.setattr(tunnels, "_TICKET_SECONDS", 0)
    statuses = []
    for path in (ticket, ticket, ticket_for(rig, anns), "/files/tunnels/guess", "/v1/cluster"):
        with tunnel(rig, path) as (status, _):
            statuses.append(status)
    assert statuses == [101, 401, 401, 401, 401]


def test_a_worker_drops_whoever_lacks_its_key_and_goes_on(rig, anns, tmp_path):
    gate = Gate(tmp_path)
    call = anns.submit(gate.pass_through, "done")
    gate.reached_by(1)
    digest = bytes.fromhex(anns.workers[0].view["spec"]["command"][-1])  # which any reader can see

    with tunnel(rig, ticket_for(rig, anns)), tunnel(rig, ticket_for(rig, anns)) as (_, stranger):
        assert stranger.readline().startswith(b"rayfleet worker")
        stranger.write(bootstrap.KNOCK.pack(digest, 0))
        stranger.flush()
        assert stranger.read() == b""
        gate.open()
        assert call.result() == "done"
