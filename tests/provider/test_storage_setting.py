"""`fleet.storage`: its forms, the check before `up`, and the keys that the head is sent."""

import json
import os
import subprocess

import pytest

from rayfleet.errors import InvalidInput
from rayfleet.specs.settings import FleetSettings
from rayfleet.storage import keys
from rayfleet.storage.opening import open_storage
from rayfleet_provider.setup import storage
from rigs import s3
from rigs.gcs import FakeGcs

slow = pytest.mark.slow


def cluster_with(setting, cloud="local"):
    return {"cluster_name": "demo", "provider": {"cloud": cloud, "fleet": {"storage": setting}}}


def keys_file(folder, given):
    (folder / "keys").write_text("".join(f"{name.lower()} = {value}\n" for name, value in given.items()))
    return str(folder / "keys")


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("s3://team/fleet/", "s3://team/fleet"),
        ({"url": "gs://team"}, "gs://team"),
        ({"url": "s3://team", "direct": False}, {"url": "s3://team", "direct": False}),
    ],
)
def test_it_is_stored_as_text_unless_it_says_more(given, stored):
    settings = FleetSettings.parse({"storage": given})

    assert settings.dump() == {"storage": stored}
    assert FleetSettings.from_store(settings.dump()).dump() == settings.dump()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("team/fleet", "storage: must be like s3://"),
        (7, "storage: must be like s3://"),
        ("s3://team/a/../b", "'..'"),
        ({"endpoint": "https://s3.example"}, "storage.url: is required"),
        ({"url": "s3://team", "endpoint": "s3.example"}, "storage.endpoint: must be like https://"),
        ({"url": "s3://team", "endpoint": "https://id:hunter2@s3.example"}, "must not hold keys"),
        ({"url": "s3://team", "credentials": "id:hunter2"}, "must be the path of a file"),
        ({"url": "s3://team", "secret_key": "hunter2"}, "unknown field"),
    ],
)
def test_a_mistake_is_named_without_quoting_a_key(given, message):
    with pytest.raises(InvalidInput, match=message) as refusal:
        FleetSettings.parse({"storage": given})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        "aws_access_key_id = id\naws_secret_access_key = s%3/t",
        "AWS_ACCESS_KEY_ID='id'\nAWS_SECRET_ACCESS_KEY=\"s%3/t\"\n",
        "\ufeffaws_access_key_id = id  # of the team\r\naws_secret_access_key = s%3/t\r\n",
        "[r2]\naws_access_key_id=id\naws_secret_access_key=s%3/t\nregion=auto",
        "[other]\naws_access_key_id=x\n[default]\naws_access_key_id=id\naws_secret_access_key=s%3/t",
    ],
)
def test_keys_are_read_as_people_write_them(tmp_path, text):
    (tmp_path / "keys").write_text(text)

    assert keys.read_s3_keys(tmp_path / "keys") == {
        "AWS_ACCESS_KEY_ID": "id",
        "AWS_SECRET_ACCESS_KEY": "s%3/t",
    }


@pytest.mark.parametrize("url", ["s3://team", "gs://team"])
@pytest.mark.parametrize(
    "text", [None, "hunter2", "[a]\naws_access_key_id=hunter2\n[b]\naws_access_key_id=b"]
)
def test_a_file_without_keys_is_refused_unquoted(tmp_path, url, text):
    if text:
        (tmp_path / "keys").write_text(text)

    with pytest.raises(InvalidInput, match=r"provider\.fleet\.storage: .*keys") as refusal:
        storage.refuse_if_wrong(cluster_with({"url": url, "credentials": str(tmp_path / "keys")}))
    assert "hunter2" not in str(refusal.value)


@slow
def test_up_refuses_what_would_fail_on_the_head_and_leaves_nothing_behind(s3_bucket, tmp_path, capsys):
    def up(**changes):
        storage.refuse_if_wrong(cluster_with(s3_bucket.setting | changes))

    up()
    assert (s3_bucket.keys(), capsys.readouterr().err) == ([], "")
    with pytest.raises(InvalidInput, match="s3://absent does not exist"):
        up(url="s3://absent")
    with pytest.raises(InvalidInput, match="Cannot list"):
        up(credentials=keys_file(tmp_path, s3.STRANGER_KEYS))
    with pytest.raises(InvalidInput, match="Cannot write"):
        up(credentials=keys_file(tmp_path, s3.READER_KEYS))
    with s3_bucket.cut_off(), pytest.raises(InvalidInput, match="Cannot reach"):
        up()


@slow
def test_a_rented_head_has_its_own_role_so_this_computers_lack_only_warns(s3_bucket, monkeypatch):
    def statuses(cloud, **changes):
        findings = storage.examine(cluster_with(s3_bucket.setting | changes, cloud), may_write=True)
        return [finding.status for finding in findings]

    assert statuses("aws", url="s3://absent") == ["fail"]
    assert statuses("gcp") == ["ok", "warn"]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert statuses("aws") == ["warn"]
    assert statuses("aws", direct=False) == ["skip"]


class ShellIn:
    def __init__(self, folder):
        self._env = {"PATH": os.environ["PATH"], "RAYFLEET_STATE_DIR": str(folder)}
        self.scripts = []

    def run(self, script, feed=()):
        self.scripts.append(script)
        subprocess.run(["bash", "-c", script], env=self._env, input=b"".join(feed), check=True)

    def stream(self, script, silence, feed):
        yield self.run(script, feed)


@slow
def test_the_head_gets_one_profile_in_a_private_file_and_uses_that(s3_bucket, tmp_path, monkeypatch):
    mine = tmp_path / "credentials"
    lines = "".join(f"{name}={value}\n" for name, value in s3.READER_KEYS.items())
    mine.write_text(f"[default]\n{lines}[payroll]\naws_secret_access_key=hunter2\n")
    cluster = cluster_with(s3_bucket.setting | {"credentials": str(mine)})
    head = ShellIn(tmp_path / "state")
    s3_bucket.put("fleet/demo/a", b"data")

    storage.send_keys(cluster["provider"], "demo", head)

    [sent] = (tmp_path / "state").iterdir()
    assert sent.stat().st_mode & 0o777 == 0o600
    assert "hunter2" not in sent.read_text() and "reader" not in head.scripts[0]
    assert "reader" not in json.dumps(FleetSettings.of(cluster).dump())
    mine.unlink()
    monkeypatch.setenv("RAYFLEET_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert open_storage(FleetSettings.of(cluster).storage, "demo").read("a") == b"data"

    storage.send_keys(cluster_with(s3_bucket.setting)["provider"], "demo", head)
    assert not sent.exists()


@slow
def test_as_text_it_follows_the_usual_variables_and_profiles(s3_bucket, tmp_path, monkeypatch):
    def write_to(url):
        open_storage(FleetSettings.parse({"storage": url}).storage, "demo").write("a", b"x")

    (tmp_path / "profiles").write_text("[work]\naws_access_key_id=testing\naws_secret_access_key=testing\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "profiles"))
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_bucket.endpoint)
    write_to(s3_bucket.url)
    with FakeGcs() as gcs:
        gcs.buckets["team"] = {}
        write_to("gs://team/fleet")

    assert s3_bucket.keys() == ["demo/a"]
    assert gcs.buckets["team"] == {"fleet/demo/a": b"x"}
