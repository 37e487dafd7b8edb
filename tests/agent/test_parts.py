"""The agent's parts that need no process."""

import io
import os
import stat
import tarfile
import threading
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rayfleet
from rayfleet.errors import InvalidInput
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.container import Port, PortSettings, Volume, parse_port, parse_volume
from rayfleet.specs.settings import FleetSettings
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.launchers.ports import Ports
from rayfleet_actors.agent.supervisor.folders import add_to_record, begin_record, read_record
from rayfleet_actors.agent.supervisor.frames import Frames
from rayfleet_actors.agent.urls.code import bucket_address
from rayfleet_actors.agent.workspace.archives import unpack
from rayfleet_actors.protocol.masking import Masker, masked
from rayfleet_actors.protocol.messages import AgentConfig, AttemptKey, Launch
from rigs.agent import SIMULATED, tar_of


@settings(max_examples=60)
@given(st.lists(st.text("ab", min_size=4, max_size=6), max_size=3), st.lists(st.text("ab\n", max_size=7)))
def test_secrets_are_masked_the_same_however_the_output_is_cut(secrets, pieces):
    masker = Masker(secrets)

    log = b"".join(masker.feed(piece.encode()) for piece in pieces) + masker.feed(b"", last=True)

    assert log.decode() == masked("".join(pieces), secrets)
    assert not any(secret in log.decode() for secret in secrets)


def test_output_is_held_back_only_while_it_could_be_a_secret():
    assert Masker(["hunter22"]).feed(b"50% hun") == b"50% "


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from([1, 2]), st.binary(max_size=12))), st.integers(1, 30))
def test_dockers_frames_are_read_however_they_arrive(frames, size):
    wire = b"".join(bytes([stream, 0, 0, 0]) + len(data).to_bytes(4) + data for stream, data in frames)
    reader = Frames()

    pieces = [piece for at in range(0, len(wire), size) for piece in reader.feed(wire[at : at + size])]

    assert [(of, byte) for of, data in pieces for byte in data] == [
        (of, byte) for of, data in frames for byte in data
    ]


def test_a_record_begins_once_and_survives_a_torn_line(tmp_path):
    begin_record(folder := str(tmp_path / "a.1"), {"format": 1, "key": 1})
    with open(f"{folder}/record", "a") as record:
        record.write('\n{"ending": [')
    add_to_record(folder, exit=0)

    assert read_record(folder) == {"format": 1, "key": 1, "exit": 0}
    with pytest.raises(FileExistsError):
        begin_record(folder, {})


def archive_of(kind, entries):
    """An entry's value is text, or a link's target in a tuple."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") if kind == "zip" else tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, value in entries.items():
            link = value[0] if isinstance(value, tuple) else None
            if kind == "zip":
                member = zipfile.ZipInfo(name)
                member.external_attr = (stat.S_IFLNK if link else stat.S_IFREG | 0o4755) << 16
                archive.writestr(member, link or value)
            else:
                member = tarfile.TarInfo(name).replace(mode=0o4755, linkname=link or "")
                member.type, member.size = (tarfile.SYMTYPE, 0) if link else (tarfile.REGTYPE, len(value))
                archive.addfile(member, None if link else io.BytesIO(value.encode()))
    return buffer


@pytest.fixture
def unpacked(tmp_path):
    def into_folder(file, **limits):
        (folder := tmp_path / "work").mkdir(exist_ok=True)
        unpack(file, str(folder), threading.Event(), **limits)
        return folder

    return into_folder


@pytest.mark.parametrize("kind", ["tar", "zip"])
@pytest.mark.parametrize(
    "entries",
    [
        {"../out": "x"},
        {"a/../../out": "x"},
        {"TMP/out": "x"},
        {"link": ("..",)},
        {"link": ("..",), "link/out": "x"},
        {"link": ("..",), "link/out": ("x",)},
        {"first": ("second/..",), "second": (".",)},
    ],
)
def test_no_path_or_link_escapes_the_workspace(kind, entries, unpacked, tmp_path):
    entries = {name.replace("TMP", str(tmp_path)): value for name, value in entries.items()}

    with pytest.raises((LaunchFailed, FileExistsError)):
        unpacked(archive_of(kind, entries))

    assert os.listdir(tmp_path) == ["work"]


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_links_inside_and_the_executable_bit_are_kept_and_setuid_is_not(kind, unpacked):
    folder = unpacked(archive_of(kind, {"./bin/run ü": "x", "run": ("bin/run ü",)}))

    assert (folder / "run").read_text() == "x"
    assert stat.S_IMODE((folder / "run").stat().st_mode) == 0o755


def test_what_an_archive_unpacks_to_is_capped_and_a_cut_one_is_refused(unpacked):
    bomb = tar_of({"a": "0" * 3 * 2**20, "b": ""})

    with pytest.raises(LaunchFailed, match="over 2MiB"):
        unpacked(io.BytesIO(bomb), most_bytes=2 * 2**20)
    with pytest.raises(LaunchFailed, match="over 1 files"):
        unpacked(io.BytesIO(bomb), most_files=1)
    for damaged in (bomb[: len(bomb) // 2], b"", archive_of("zip", {"a": "b"}).getvalue()[:-9]):
        with pytest.raises(LaunchFailed, match="not a whole"):
            unpacked(io.BytesIO(damaged))


@pytest.mark.parametrize(
    ("link", "address"),
    [
        ("https://my.team.s3.amazonaws.com/a%20b.zip?Signature=1", "s3://my.team/a b.zip"),
        ("https://s3.us-west-2.amazonaws.com/team/a.zip?X-Amz-Signature=1", "s3://team/a.zip"),
        ("https://storage.googleapis.com/team/a.zip?X-Goog-Signature=1", "gs://team/a.zip"),
        ("https://team.s3.amazonaws.com/a.zip", None),
        ("https://team.s3.amazonaws.com.example/a.zip?Signature=1", None),
    ],
)
def test_a_signed_link_names_its_bucket(link, address):
    assert bucket_address(link) == address


def test_ports_and_volumes_are_written_as_in_docker():
    assert list(map(parse_port, ["80", " 8080:80 ", "127.0.0.1::80", "0.0.0.0:53:53/UDP"])) == [
        Port(80),
        Port(80, 8080),
        Port(80, None, "127.0.0.1"),
        Port(53, 53, "0.0.0.0", "udp"),
    ]
    assert list(map(parse_volume, ["/a b:/c/:ro,z", "name:/data", "/scratch"])) == [
        Volume("/a b", "/c", ("ro", "z")),
        Volume("name", "/data"),
        Volume(None, "/scratch"),
    ]


@pytest.mark.parametrize(
    ("parse", "text"),
    [(parse_port, text) for text in ("", "0", "65536", "80-90", "http", "1.2:80:80", "80/sctp", "٨٠")]
    + [(parse_volume, text) for text in ("", "data", "./a:/b", "~/a:/b", "/a:/", "/a:/b:rx", "/a:/b:ro:z")],
)
def test_other_ports_and_volumes_are_refused(parse, text):
    with pytest.raises(InvalidInput):
        parse(text)


@pytest.mark.parametrize("given", ["100-200", " 100 - 200", "100:200", [100, 200], {"Range": "100-200"}])
def test_the_range_of_ports_may_stand_alone(given):
    assert FleetSettings.parse({"ports": given}).ports.bounds == (100, 200)


@pytest.mark.parametrize("given", ["200-100", "0-9", "many", True, {"opened": True}])
def test_a_bad_range_of_ports_is_refused(given):
    with pytest.raises(InvalidInput):
        PortSettings.parse(given)


@pytest.mark.parametrize(
    ("addresses", "shown"),
    [(("10.0.0.5", "203.0.113.5"), "203.0.113.5"), (("10.0.0.5",), "10.0.0.5"), ((), "127.0.0.1")],
)
def test_an_open_port_shows_the_public_address_else_the_private_else_loopback(addresses, shown):
    ports = Ports(
        AgentConfig("c", "n", SIMULATED, FleetSettings.parse({"ports": {"open": True}}), False, *addresses)
    )
    spec = ActionSpec.parse({"image": "app", "ports": [80, "127.0.0.1::81"]})

    views = map(ports.view, ports.assign("a.1", Launch(AttemptKey("a", 1), spec, [], 1, replica=True)))

    private = addresses[0] if addresses else "127.0.0.1"
    assert [view["address"].split(":")[0] for view in views] == [private, shown, "127.0.0.1"]


def test_reporting_progress_outside_an_action_or_without_an_agent_does_no_harm(monkeypatch, tmp_path):
    assert rayfleet.report(step=1) is False
    monkeypatch.setenv("RAYFLEET_PROGRESS_SOCKET", f"{tmp_path}/progress.sock")
    monkeypatch.setenv("RAYFLEET_PROGRESS_TOKEN", "token")
    assert rayfleet.report(step=1) is False
