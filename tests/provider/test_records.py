"""What the local and SSH clouds do with records that are older, newer or damaged."""

import json
import os
import subprocess
from dataclasses import replace

import pytest

from rayfleet_provider import FleetProvider
from rayfleet_provider.cloud import CLUSTER_TAG
from rayfleet_provider.clouds.local import LocalCloud, ports, records
from rayfleet_provider.clouds.ssh import SshCloud, claims
from rayfleet_provider.errors import CloudError, NoCapacity, UnreadableRecord
from rayfleet_provider.node.commands import end_node
from rayfleet_provider.node.processes import marked_processes
from rigs.memory_cloud import worker_tags

TAGS = {**worker_tags("small"), CLUSTER_TAG: "lab"}
NEWER = "has format 2, and this rayfleet reads up to 1"
DAMAGES = {
    "empty": lambda text: "",
    "cut short": lambda text: text[:20],
    "zeros": lambda text: "\0" * len(text),
    "no object": lambda text: "null",
    "no id": lambda text: text.replace('"id"', '"di"'),
}


def newer(text):
    return text.replace('"format": 1', '"format": 2')


every_damage = pytest.mark.parametrize(
    ("spoil", "message"),
    [(newer, NEWER), *((each, "damaged") for each in DAMAGES.values())],
    ids=["newer", *DAMAGES],
)


def rewrite(file, change):
    file.write_text(change(file.read_text()))


def add_migration(monkeypatch, module):
    """Be the next release, whose format adds a field."""
    later = replace(module.FORMAT, migrations=[lambda record: {**record, "added": True}])
    monkeypatch.setattr(module, "FORMAT", later)


class Local:
    def __init__(self, home):
        self.root = home / "clusters/lab"

    def cloud(self, name="lab"):
        return LocalCloud({"cloud": "local"}, name)

    def launch(self, key="a", name="lab"):
        [instance] = self.cloud(name).launch({}, {**TAGS, CLUSTER_TAG: name}, 1, zone="local", key=key)
        return instance

    def file(self, instance):
        return self.root / "nodes" / instance.id / "node.json"


@pytest.fixture
def local(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYFLEET_HOME", str(tmp_path))
    made = []
    write = records.Records.write

    def remembering(self, record):
        made.append((self, record))
        write(self, record)

    monkeypatch.setattr(records.Records, "write", remembering)
    rig = Local(tmp_path)
    yield rig
    for store, record in made:  # mends what the test spoilt, so that its node can be ended
        if store.file(record.id).exists():
            write(store, record)
            rig.cloud(record.tags[CLUSTER_TAG]).terminate([record.id])


class Ssh:
    """One machine, for which a stand-in `ssh` runs the commands here."""

    provider = {"cloud": "ssh", "access": {"auth": {"ssh_user": "me"}, "hosts": ["box.invalid"], "ports": {}}}

    def __init__(self, home):
        self._file = home / ".rayfleet/claims" / f"{os.uname().nodename}.json"

    def cloud(self, name="lab"):
        return SshCloud(self.provider, name)

    def launch(self, cloud=None):
        cloud = cloud or self.cloud()
        tags = {**TAGS, CLUSTER_TAG: cloud.cluster_name}
        [instance] = cloud.launch({"hosts": ["box.invalid"]}, tags, 1, zone="default", key="a")
        return instance

    def file(self, instance=None):
        return self._file


@pytest.fixture
def ssh(tmp_path, monkeypatch):
    program = tmp_path / "ssh"
    program.write_text('#!/bin/sh\nfor last; do :; done; exec sh -c "$last"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAYFLEET_HOME", str(tmp_path / "laptop"))
    return Ssh(tmp_path)


@pytest.fixture(params=["local", "ssh"])
def rig(request):
    return request.getfixturevalue(request.param)


@every_damage
def test_a_machine_whose_record_cannot_be_read_is_never_taken_for_gone(rig, spoil, message):
    instance = rig.launch()
    sound = rig.file(instance).read_text()
    rewrite(rig.file(instance), spoil)

    with pytest.raises(UnreadableRecord, match=message):
        rig.cloud().instances()
    with pytest.raises(UnreadableRecord, match=message):
        rig.cloud().terminate([instance.id])
    with pytest.raises(UnreadableRecord, match=message):
        rig.cloud().tag(instance.id, {"extra": "1"})

    assert rig.file(instance).read_text() == spoil(sound)
    rig.file(instance).write_text(sound)
    assert rig.cloud().instances() == [instance]


def test_down_fails_with_the_cause_rather_than_leave_a_machine_behind(rig, capsys):
    rewrite(rig.file(rig.launch()), newer)
    cloud = rig.cloud()
    cloud.needs_installation = False  # spares the test the building of a wheel
    down = FleetProvider({**cloud.provider, "source": {}}, "lab", cloud=cloud)

    with pytest.raises(SystemExit) as ending:
        down.nodes_for_teardown({"ray-node-type": "worker"})

    assert ending.value.code == 1
    assert NEWER in capsys.readouterr().err


def test_an_older_record_is_migrated_by_its_first_change_after_a_copy_is_kept(rig, monkeypatch):
    instance = rig.launch()
    file = rig.file(instance)
    original = file.read_text()
    add_migration(monkeypatch, records if isinstance(rig, Local) else claims)

    assert rig.cloud().instances() == [instance]
    rig.cloud().tag(instance.id, {"extra": "1"})
    rig.cloud().tag(instance.id, {"extra": "2"})

    assert file.with_name(f"{file.name}.format-1").read_text() == original
    changes = {"format": 2, "added": True, "tags": {**TAGS, "extra": "2"}}
    assert json.loads(file.read_text()) == json.loads(original) | changes


def test_a_field_that_a_later_release_added_survives_a_change(rig):
    instance = rig.launch()
    rewrite(rig.file(instance), lambda text: text.replace('"id"', '"later": [1], "id"'))

    rig.cloud().tag(instance.id, {"extra": "1"})

    assert json.loads(rig.file(instance).read_text())["later"] == [1]


@every_damage
def test_a_listed_machine_stays_listed_when_its_claim_becomes_unreadable(ssh, spoil, message, capsys):
    cloud = ssh.cloud()
    instance = ssh.launch(cloud)
    rewrite(ssh.file(), spoil)

    cloud._scan()

    assert cloud.instances() == [instance]
    assert message in capsys.readouterr().err


def test_a_claim_that_a_newer_release_rewrote_is_not_written_back_in_the_old_format(ssh):
    cloud = ssh.cloud()
    instance = ssh.launch(cloud)
    rewrite(ssh.file(), newer)

    with pytest.raises(CloudError):
        cloud.tag(instance.id, {"extra": "1"})

    assert json.loads(ssh.file().read_text())["format"] == 2


def test_a_machine_is_not_reported_free_while_its_damaged_claim_is_still_there(ssh):
    cloud = ssh.cloud()
    instance = ssh.launch(cloud)
    ssh.file().write_text("")

    with pytest.raises(UnreadableRecord, match=r"remove it from ~/\.rayfleet/claims"):
        cloud.terminate([instance.id])
    assert cloud.instances() == [instance]

    ssh.file().unlink()
    cloud.terminate([instance.id])
    assert cloud.instances() == []


def test_a_listing_works_again_once_the_damaged_claim_is_removed(ssh):
    ssh.launch()
    ssh.file().write_text("")
    cloud = ssh.cloud()
    for _ in range(2):
        cloud._scan()
        with pytest.raises(UnreadableRecord):
            cloud.instances()

    ssh.file().unlink()
    cloud._scan()

    assert cloud.instances() == []


def test_another_clusters_newer_claim_only_keeps_its_machine_from_being_taken(ssh):
    ssh.launch(ssh.cloud("theirs"))
    rewrite(ssh.file(), newer)

    assert ssh.cloud().instances() == []
    with pytest.raises(NoCapacity, match=f"box.invalid {NEWER}"):
        ssh.launch()


def test_a_damaged_claim_on_a_machine_that_was_seen_free_does_not_stop_the_listing(ssh):
    cloud = ssh.cloud()
    assert cloud.instances() == []
    ssh.launch(ssh.cloud("theirs"))
    ssh.file().write_text("")

    cloud._scan()

    assert cloud.instances() == []


def test_a_local_node_is_ended_although_its_neighbours_record_is_damaged(local):
    sound, damaged = local.launch("a"), local.launch("b")
    mark = local.cloud().shell(sound).mark
    local.file(damaged).write_text("")

    local.cloud().terminate([sound.id])

    assert marked_processes(mark) == []
    assert ports.read(local.root)  # the damaged node still uses them


@pytest.mark.slow
def test_the_command_that_a_damaged_local_record_names_ends_its_node(local):
    instance = local.launch()
    shell = local.cloud().shell(instance)
    shell.temp.rmdir()  # only the record knew where it is
    local.file(instance).write_text("")
    with pytest.raises(UnreadableRecord) as refusal:
        local.cloud().instances()
    assert marked_processes(shell.mark)

    subprocess.run(["bash", "-c", str(refusal.value).partition("with: ")[2]], check=True)

    assert marked_processes(shell.mark) == []
    assert local.cloud().instances() == []


@pytest.mark.parametrize(("spoil", "message"), [(newer, NEWER), (DAMAGES["empty"], "ports.json is damaged")])
def test_unreadable_ports_stop_their_own_cluster_and_no_other(local, spoil, message):
    first = local.launch("a")
    rewrite(local.root / "ports.json", spoil)

    with pytest.raises(UnreadableRecord, match=message):
        local.launch("b")

    assert local.cloud().instances() == [first]
    assert local.launch(name="other")


def test_down_keeps_a_head_whose_store_it_cannot_reach_for_newer_ports(local, capsys):
    down = FleetProvider({"cloud": "local", "source": {}}, "lab")
    down.create_node({}, {"ray-node-type": "head", "ray-runtime-config": "set-up"}, 1)
    rewrite(local.root / "ports.json", newer)

    with pytest.raises(SystemExit):
        down.nodes_for_teardown({"ray-node-type": "head"})

    assert NEWER in capsys.readouterr().err
    assert len(local.cloud().instances()) == 1


def test_older_ports_are_migrated_after_a_copy_is_kept(local, monkeypatch):
    local.launch()
    original = (local.root / "ports.json").read_text()
    add_migration(monkeypatch, ports)

    assert ports.read(local.root) == json.loads(original)["ports"]
    assert (local.root / "ports.json.format-1").read_text() == original


def test_a_damaged_list_of_rays_sessions_does_not_keep_a_node_from_ending(local):
    shell = local.cloud().shell(local.launch())
    (shell.state / "ray.sessions").write_bytes(b"\0\xff\0")

    assert end_node(shell.state, shell.mark) == []
    assert marked_processes(shell.mark) == []


def test_the_list_of_types_out_of_capacity_may_be_saved_by_powershell(local):
    local.root.mkdir(parents=True)
    (local.root / "out_of_capacity").write_bytes("small\r\n".encode("utf-16"))

    with pytest.raises(NoCapacity):
        local.launch()
