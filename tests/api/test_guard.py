import hashlib
import re
import socket
import ssl
import stat

import httpx
import psutil
import pytest

import rayfleet
from rayfleet.protocol.wire import MOST_BATCH, MOST_BODY_BYTES, MOST_CODE_BYTES
from rayfleet.specs.listen import ListenSettings
from rayfleet_actors.head.access.tls import certificate
from rigs.fleet import free_port
from rigs.sdk import fleet_without_capacity

pytestmark = pytest.mark.slow
ACTION = {"command": "true", "gpu_memory": "1GiB"}


def member(rig, user, role="submit", **options):
    return rayfleet.connect(rig.url, token=rig.fleet.create_token(user, role, **options)["token"])


def routes(rig):
    for path, operations in rig.http.get("/openapi.json").json()["paths"].items():
        for method in operations:
            yield method.upper(), re.sub(r"\{\w+\}", "x", path)


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer wrong", "Basic token-of-the-test"])
def test_every_route_but_health_needs_the_token(rig, authorization):
    headers = {"authorization": authorization}
    asked = [*routes(rig), ("GET", "/openapi.json")]
    statuses = {route: rig.http.request(*route, headers=headers).status_code for route in asked}
    assert len(statuses) > 30
    assert {route: status for route, status in statuses.items() if status != 401} == {("GET", "/health"): 200}


def test_a_read_only_token_changes_nothing(rig):
    headers = {"authorization": f"Bearer {rig.fleet.create_token('viewer', 'read-only')['token']}"}
    changing = [route for route in routes(rig) if route[0] != "GET"]
    allowed = {
        path
        for method, path in changing
        if rig.http.request(method, path, headers=headers).status_code != 403
    }
    assert allowed == {
        "/v1/wait",
        "/v1/dry-run",
        "/v1/dry-run/service",
        "/v1/objects/locate",
        "/v1/actions/x/group-logs",
    }
    assert rig.http.get("/v1/actions", headers=headers).status_code == 200


def test_an_action_records_its_user_and_only_they_or_an_admin_may_touch_it(rig):
    ada, bob, admin = member(rig, "ada"), member(rig, "bob"), member(rig, "root", "admin")
    action = ada.submit(**ACTION)
    theirs = bob.action(action.id)
    assert theirs.view["user"] == "ada"

    for attempt in (theirs.stop, theirs.restart, lambda: theirs.exec("true")):
        with pytest.raises(rayfleet.Unauthorized, match="belongs to ada"):
            attempt()
    action.stop()
    assert action.reason == "stopped by ada"
    admin.action(action.id).restart()
    assert action in bob.actions("pending")


def test_nodes_secrets_and_tokens_are_for_admins(rig):
    ada = member(rig, "ada")
    for attempt in (
        lambda: ada.add_node("small"),
        lambda: ada.operate_node("delete", "head-0"),
        lambda: ada.set_secret("A", "b"),
        lambda: ada.create_token("ada", "admin"),
        ada.tokens,
    ):
        with pytest.raises(rayfleet.Unauthorized, match="role admin"):
            attempt()


def test_a_token_outlasts_a_restart_but_not_its_revocation_or_expiry(rig):
    made = rig.fleet.create_token("ci")
    brief = rig.fleet.create_token("guest", expires_in="1ms")
    rig.restart_scheduler()
    ci = rayfleet.connect(rig.url, token=made["token"])
    assert made["token"] not in repr(rig.fleet.tokens())
    assert not any(made["token"].encode() in file.read_bytes() for file in rig.state.rglob("*.db*"))

    assert [token["id"] for token in rig.fleet.revoke_token("ci")] == [made["id"]]
    with pytest.raises(rayfleet.Unauthorized, match="revoked"):
        ci.nodes()
    with pytest.raises(rayfleet.Unauthorized, match="expired"):
        rayfleet.connect(rig.url, token=brief["token"])


@pytest.mark.parametrize(
    ("request_line", "limit"),
    [("POST /v1/actions", MOST_BODY_BYTES), (f"PUT /v1/code/sha256:{'0' * 64}", MOST_CODE_BYTES)],
)
def test_a_body_that_is_too_large_is_refused_before_it_is_sent(rig, request_line, limit):
    head = (
        f"{request_line} HTTP/1.1\r\nauthorization: Bearer {rig.token}\r\ncontent-length: {limit + 1}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", rig.port), timeout=60) as peer:
        peer.sendall(head.encode())
        assert peer.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    ("content", "status", "words"),
    [
        (lambda: iter([b" " * 2**20] * 17), 413, "over 16 MiB"),
        (lambda: b"[" * 33 + b"]" * 33, 413, "32 levels"),
        (lambda: b"[" * 100_000, 413, "32 levels"),
        (lambda: b'{"actions": [' + b"{}," * MOST_BATCH + b"{}]}", 413, "at most 10000"),
        (lambda: b'{"other": [' + b"0," * MOST_BATCH + b"0]}", 413, "other takes at most 10000"),
        (lambda: b'{"actions": [{"command": "\\ud800"}]}', 400, "not valid JSON"),
        (lambda: b'{"actions": [{"command": "a", "cpus": NaN}]}', 400, "not valid JSON"),
        (lambda: b"command: true", 400, "not valid JSON"),
        (lambda: b'{"action": []}', 400, "did you mean 'actions'"),
        (lambda: b"", 400, "is required"),
    ],
)
def test_a_body_past_a_limit_or_malformed_is_refused_with_the_cause(rig, content, status, words):
    response = rig.http.post("/v1/actions", content=content())
    assert (response.status_code, words in response.json()["message"]) == (status, True), response.text


def test_json_is_taken_as_curl_and_notepad_send_it(rig):
    body = b'\xef\xbb\xbf{"actions": [{"Command": "true", "gpu-memory": "1g", "id": "by-curl"}]}'
    response = rig.http.post("/v1/actions", content=body, headers={"content-type": "text/plain"})
    assert response.json() == {"ids": ["by-curl"]}


def test_an_upload_that_does_not_match_its_digest_is_not_kept(rig):
    path = f"/v1/code/sha256:{hashlib.sha256(b'whole').hexdigest()}"
    assert rig.http.put(path, content=b"who").status_code == 400
    assert rig.http.get(path).json() == {"present": False}
    assert rig.http.put(path, content=b"whole").status_code == 204
    assert rig.http.get(path).json() == {"present": True}


def test_a_refused_secret_is_not_repeated(rig):
    response = rig.http.put("/v1/secrets/A", json={"value": ["hunter2"]})
    assert response.status_code == 400
    assert "hunter2" not in response.text


def test_a_request_through_ray_is_the_owners_unless_it_brings_a_token(rig):
    handle = rig.assembly.api.handle
    assert rig.call(handle, "GET", "/v1/tokens", {}, b"")[0] == 200
    assert rig.call(handle, "GET", "/v1/tokens", {"Authorization": "Bearer wrong"}, b"")[0] == 401


def test_the_api_listens_on_loopback_alone(rig):
    listening = [it.laddr for it in psutil.Process().net_connections() if it.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == rig.port] == ["127.0.0.1"]


def test_a_team_needs_only_the_url_and_a_token_and_the_heads_files_are_its_owners(tmp_path):
    port = free_port()
    url = f"https://127.0.0.1:{port}"
    with fleet_without_capacity(tmp_path, listen=f"127.0.0.1:{port}") as rig:
        token = rig.fleet.create_token("ada")["token"]
        rig.fleet.set_secret("A", "b")
        rig.restart_scheduler()

        (code := tmp_path / "code").mkdir()
        assert rayfleet.connect(url, token=token).submit(**ACTION, code=code).view["user"] == "ada"
        with pytest.raises(rayfleet.Unauthorized, match="certificate differs"):
            rayfleet.connect(url, token=token[:-8] + "0" * 8)
        with pytest.raises(rayfleet.Unauthorized, match="not trusted"):
            rayfleet.connect(url, token=rig.token)
        trust = ssl.create_default_context(cafile=rig.runtime.state / "keys/tls.crt")
        assert httpx.get(f"{url}/v1/nodes", verify=trust, trust_env=False).status_code == 401

        modes = {file: stat.S_IMODE(file.stat().st_mode) for file in rig.runtime.state.rglob("*")}
        assert len(modes) > 8
        assert [file for file, mode in modes.items() if mode & 0o077] == []


def test_a_supplied_certificate_is_checked_by_its_issuer(tmp_path, monkeypatch):
    cert, key, _ = certificate(ListenSettings(), tmp_path / "issued")
    listen = {"host": "127.0.0.1", "port": free_port(), "cert": str(cert), "key": str(key)}
    with fleet_without_capacity(tmp_path, listen=listen) as rig:
        url, token = f"https://127.0.0.1:{listen['port']}", rig.fleet.create_token("ada")["token"]
        with pytest.raises(rayfleet.Unauthorized, match="SSL_CERT_FILE"):
            rayfleet.connect(url, token=token)
        monkeypatch.setenv("SSL_CERT_FILE", str(cert))
        assert rayfleet.connect(url, token=token).name == "rig"

    key.unlink()
    with pytest.raises(rayfleet.InvalidInput, match=r"fleet\.listen: cannot use"):
        certificate(ListenSettings.parse(listen), tmp_path).server_context()


def test_a_stranger_who_connects_and_asks_nothing_is_dropped(tmp_path, monkeypatch):
    port = free_port()
    with fleet_without_capacity(tmp_path, listen=f"127.0.0.1:{port}") as rig:
        monkeypatch.setattr("rayfleet_actors.head.artifacts.serving.connections._FIRST_REQUEST_WITHIN", 0.2)
        trust = ssl.create_default_context(cafile=rig.runtime.state / "keys/tls.crt")
        plain = socket.create_connection(("127.0.0.1", port), timeout=60)
        with trust.wrap_socket(plain, server_hostname="localhost") as peer:
            assert peer.recv(1) == b""
