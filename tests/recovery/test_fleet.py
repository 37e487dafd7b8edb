"""A fleet in this process, on a real S3 server, whose head is lost or replaced."""

import gzip
import shutil
import ssl
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import httpx
import pytest

import rayfleet
from rayfleet.errors import Unavailable
from rayfleet.protocol import copies
from rayfleet.protocol.epochs import Tenure
from rayfleet_actors.head.recovery import keeper, log_parts, succession
from rayfleet_actors.head.recovery.copier import Pace
from rayfleet_actors.head.recovery.log_copier import LogCopier
from rigs.fleet import InProcessFleet, free_port
from rigs.sdk import once_there
from rigs.waiting import until

pytestmark = pytest.mark.slow

BRISK = Pace(shipment=0.1, fence=0.1, running_log=0.1, outage=0.1)


@pytest.fixture(autouse=True)
def brisk_and_without_the_developers_key(monkeypatch, tmp_path):
    monkeypatch.setattr(keeper, "PACE", BRISK)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAYFLEET_SECRET_KEY", raising=False)


@pytest.fixture
def start(tmp_path, s3_bucket):
    with ExitStack() as running:

        def start(folder="fleet", **settings):
            settings = {"storage": s3_bucket.setting, "memory_threshold": 1, "disk_threshold": 1, **settings}
            rig = running.enter_context(InProcessFleet(tmp_path / folder, fleet=settings))
            rig.fleet = running.enter_context(rayfleet.connect(rig.url, token=rig.token, timeout=60))
            return rig

        yield start


def ask(rig, method, path, token=None):
    headers = {"authorization": f"Bearer {token or rig.token}"}
    return httpx.request(method, rig.url + path, headers=headers, timeout=60, trust_env=False)


def destroy_head(rig):
    rig.stop_scheduler()
    shutil.rmtree(rig.state)
    rig.state.mkdir()


def replace_head(rig):
    destroy_head(rig)
    rig.start_scheduler()


def copy_everything(rig):
    rig.call(rig.runtime.logs_copied)
    rig.call(rig.runtime.copied)


def log_of(action):
    return b"".join(action.log_bytes()).decode()


@contextmanager
def failing_fast(rig):
    copier = rig.assembly._keeper._copier
    copier._pace = replace(BRISK, barrier=0.3)
    yield
    copier._pace = BRISK


def test_a_new_head_has_the_history_logs_secrets_and_tokens_and_says_how_old_they_are(start):
    rig = start()
    rig.fleet.set_secret("KEY", "hunter2")
    kept, revoked = rig.fleet.create_token("ann"), rig.fleet.create_token("bob")
    done = rig.fleet.submit("echo before", cpus=0.1)
    done.wait()
    copy_everything(rig)
    rig.fleet.revoke_token("bob")
    last_event = rig.call(rig.scheduler.last_event)
    ray_token = rig.call(rig.runtime.secrets.token_for, "an attempt")

    replace_head(rig)

    assert rig.call(rig.runtime.secrets.token_for, "an attempt") == ray_token
    assert rig.call(rig.runtime.secrets.token_for, "another") not in (ray_token, rig.token)
    assert "which was last written" in rig.call(rig.assembly.notes)[0]
    assert (done.view["state"], log_of(done)) == ("succeeded", "before\n")
    assert ask(rig, "GET", "/v1/nodes", kept["token"]).status_code == 200
    assert ask(rig, "GET", "/v1/nodes", revoked["token"]).status_code == 401
    assert rig.call(rig.runtime.secrets.values, ["KEY"]) == {"KEY": "hunter2"}
    (restored,) = [event for event in rig.fleet.events() if event["type"] == "head.restored"]
    assert restored["number"] > last_event + 10**8


def test_a_new_head_takes_over_attempts_that_the_copy_had_not_heard_of(start, s3_bucket, tmp_path):
    rig = start()
    runs, go = tmp_path / "runs", tmp_path / "go"
    known = rig.fleet.submit(f"echo known | tee -a {runs}; {once_there(go)}", cpus=0.1)
    known.wait(until="running")
    copy_everything(rig)

    with s3_bucket.cut_off():
        ended = rig.fleet.submit(f"echo ended | tee -a {runs}", cpus=0.1)
        ended.wait()
        unheard = rig.fleet.submit(f"echo unheard | tee -a {runs}; {once_there(go)}", cpus=0.1)
        unheard.wait(until="running")
        until(lambda: any(event["subject"] == "copy" for event in rig.fleet.events()), "word of the outage")
        destroy_head(rig)
    rig.start_scheduler()
    until(lambda: not rig.call(lambda: rig.scheduler.is_taking_over), "the takeover")
    go.touch()

    for action, name in ((known, "known"), (ended, "ended"), (unheard, "unheard")):
        action.wait()
        view = action.view
        assert (view["state"], view["attempt"], log_of(action)) == ("succeeded", 1, f"{name}\n")
    assert sorted(runs.read_text().split()) == ["ended", "known", "unheard"]


@pytest.mark.parametrize("path", ["/v1/tokens/bob", "/v1/secrets/KEY"])
def test_a_removal_during_an_outage_holds_at_once_but_succeeds_only_when_repeated(start, s3_bucket, path):
    rig = start()
    rig.fleet.set_secret("KEY", "hunter2")
    rig.fleet.create_token("bob")
    copy_everything(rig)
    listing = path.rpartition("/")[0]

    with s3_bucket.cut_off(), failing_fast(rig):
        for _ in range(2):
            refused = ask(rig, "DELETE", path)
            assert refused.status_code == 503
            assert "not yet safe" in refused.json()["message"]
        assert ask(rig, "GET", listing).json() == []
    assert ask(rig, "DELETE", path).is_success
    assert ask(rig, "DELETE", path).status_code == 404

    replace_head(rig)
    assert ask(rig, "GET", listing).json() == []


def test_an_outage_stops_no_restart_and_shows_in_doctor_and_events_until_it_ends(start, s3_bucket):
    rig = start()

    def copy_check():
        return ask(rig, "GET", "/v1/node-checks").json()["head"][0]

    def states():
        return [event["data"]["state"] for event in rig.fleet.events() if event["subject"] == "copy"]

    with s3_bucket.cut_off():
        rig.restart_scheduler()
        until(lambda: states() == ["down"])
        assert copy_check()["status"] == "fail"
    until(lambda: states() == ["down", "up"] and copy_check()["status"] == "ok")


def test_a_head_that_is_replaced_answers_nothing_but_that(start, s3_bucket):
    port = free_port()
    old = start("old", listen={"host": "127.0.0.1", "port": port, "gateway_port": False})
    copy_everything(old)
    trust = ssl.create_default_context(cafile=old.runtime.certificate.cert)

    start("new")

    def refusal(url, **options):
        try:
            answer = httpx.get(f"{url}/health", trust_env=False, **options)
        except httpx.TransportError:
            return None
        return answer.status_code == 503 and answer.json()["message"]

    assert "replaced by" in until(lambda: refusal(old.url))
    assert "replaced by" in until(lambda: refusal(f"https://127.0.0.1:{port}", verify=trust))
    assert not Tenure.read(old.state, f"{s3_bucket.url}/fleet/rig").in_charge
    with pytest.raises(Unavailable, match="replaced by"):
        old.call(old.runtime.copied)
    old.stop_scheduler()
    with s3_bucket.cut_off(), pytest.raises(Unavailable, match="replaced by"):
        old.start_scheduler()


def test_a_final_copy_runs_nothing_again(start):
    rig = start()
    rig.shortages.update(small="sold out", big="sold out")
    waiting = rig.fleet.submit("true", gpu_memory="1GiB")
    copy_everything(rig)
    objects = succession.bucket_of(rig.config)
    destroy_head(rig)
    copies.mark_final(objects, at=time.time())

    rig.start_scheduler()

    assert (waiting.view["state"], waiting.view["reason_code"]) == ("stopped", "cluster_shut_down")
    assert not rig.call(lambda: rig.scheduler.is_taking_over)


def test_a_restored_head_serves_before_it_has_old_logs_and_fetches_one_that_is_asked_for(start, monkeypatch):
    rig = start()
    done = rig.fleet.submit("echo old", cpus=0.1)
    done.wait()
    copy_everything(rig)

    async def stuck(self):
        pass

    monkeypatch.setattr(LogCopier, "run", stuck)
    replace_head(rig)

    assert not (rig.runtime.state / "logs" / done.id).exists()
    assert log_of(done) == "old\n"


def test_a_log_leaves_the_bucket_with_its_action(start):
    rig = start()
    objects = succession.bucket_of(rig.config)
    gone, kept = (rig.fleet.submit("echo hello", cpus=0.1) for _ in range(2))
    rig.fleet.wait([gone, kept])
    until(lambda: len(list(log_parts.listing(objects))) == 2)

    gone.delete()

    until(lambda: [part.key.action for part in log_parts.listing(objects)] == [kept.id])


def test_no_key_lies_in_the_bucket_and_the_wrong_token_destroys_none(start, s3_bucket, monkeypatch):
    monkeypatch.setattr(succession, "SILENCE_SECONDS", -60)
    rig = start(listen={"host": "127.0.0.1", "port": free_port(), "gateway_port": False})
    rig.fleet.set_secret("FIRST", "hunter2")
    pinned = rig.fleet.create_token("ann")
    copy_everything(rig)
    keys = [(rig.runtime.state / "keys" / name).read_bytes() for name in ("secrets.key", "tls.key")]
    fingerprint, right_token = rig.runtime.certificate.fingerprint, rig.token
    stored = b"".join(map(_plain, map(s3_bucket.get, s3_bucket.keys())))
    assert b"wrapped-keys" in stored
    assert not any(secret in stored for secret in (b"hunter2", rig.token.encode(), keys[0], keys[1][40:80]))

    rig.token = "a teammate's"
    replace_head(rig)
    warning = rig.call(rig.assembly.notes)[1]
    assert all(words in warning for words in ("cannot be read: FIRST", pinned["id"], "~/.ray/auth_token"))
    rig.call(rig.runtime.secrets.set, "SECOND", "meanwhile")
    copy_everything(rig)

    rig.token = right_token
    rig.restart_scheduler()
    copy_everything(rig)
    replace_head(rig)

    values = rig.call(rig.runtime.secrets.values, ["FIRST", "SECOND"])
    assert values == {"FIRST": "hunter2", "SECOND": "meanwhile"}
    assert rig.runtime.certificate.fingerprint == fingerprint
    assert len(rig.call(rig.assembly.notes)) == 1


def _plain(content):
    return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content


def test_with_a_secret_key_any_token_restores_the_keys_and_none_does_without_it(start, monkeypatch):
    monkeypatch.setattr(succession, "SILENCE_SECONDS", -60)
    monkeypatch.setenv("RAYFLEET_SECRET_KEY", "a passphrase")
    rig = start(listen={"host": "127.0.0.1", "port": free_port(), "gateway_port": False})
    rig.fleet.set_secret("KEY", "hunter2")
    copy_everything(rig)
    fingerprint = rig.runtime.certificate.fingerprint

    monkeypatch.delenv("RAYFLEET_SECRET_KEY")
    replace_head(rig)
    assert "RAYFLEET_SECRET_KEY" in rig.call(rig.assembly.notes)[1]
    copy_everything(rig)

    monkeypatch.setenv("RAYFLEET_SECRET_KEY", "a passphrase")
    rig.token = "a teammate's"
    replace_head(rig)
    assert rig.call(rig.runtime.secrets.values, ["KEY"]) == {"KEY": "hunter2"}
    assert rig.runtime.certificate.fingerprint == fingerprint
