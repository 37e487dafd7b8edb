"""Local inputs on their way to the cluster, on the head's disk and in a bucket."""

import os
import threading
import time
import zlib

import pytest

import rayfleet
from rayfleet.client import storage
from rayfleet.client.fleet import Fleet
from rayfleet.client.session import Reply, Session
from rayfleet.errors import NoRoom
from rayfleet.storage import uploading
from rayfleet.storage.downloading import download, read_manifest
from rayfleet.storage.manifests import PIECE_BYTES
from rayfleet.storage.signed import SignedRepository
from rigs.fleet import free_port
from rigs.repository import files_in, noise, write_files
from rigs.sdk import fleet_without_capacity, one_node_fleet, storage_of
from rigs.waiting import until

pytestmark = pytest.mark.slow
on_both_storages = pytest.mark.parametrize("rig", ["disk", "bucket"], indirect=True)
MIB = 2**20


@pytest.fixture(scope="module")
def rig(request, tmp_path_factory):
    with (
        storage_of(request) as (bucket, settings),
        fleet_without_capacity(
            tmp_path_factory.mktemp("fleet"), listen=f"127.0.0.1:{free_port()}", **settings
        ) as rig,
    ):
        rig.bucket = bucket
        yield rig


@pytest.fixture
def corpus(tmp_path, request):
    """Its content is this test's alone."""
    seed = zlib.crc32(request.node.name.encode())
    files = {"big.bin": noise(3 * MIB, seed), "deep/small.txt": str(seed), ".gitignore": "*"}
    return settled(write_files(tmp_path / "corpus", files))


def settled(folder):
    """Wait until a further write would show in the files' times, so that they can be remembered."""
    latest = max(path.stat().st_ctime for path in folder.rglob("*"))
    until(lambda: time.time() > latest + 0.06, every=0.01)
    return folder


@pytest.fixture
def sent(monkeypatch):
    """The size of each object that is uploaded."""
    sizes = []
    put = SignedRepository.put

    def counting(self, object, data):
        put(self, object, data)
        sizes.append(len(data))

    monkeypatch.setattr(SignedRepository, "put", counting)
    return sizes


@pytest.fixture
def opened(monkeypatch):
    """The path of each file that is read for an upload."""
    paths = []
    open_source = uploading.open_source
    monkeypatch.setattr(uploading, "open_source", lambda file: paths.append(file.path) or open_source(file))
    return paths


def before_the_first_object(monkeypatch, step):
    put = SignedRepository.put
    steps = [step]
    lock = threading.Lock()

    def interrupted(self, object, data):
        with lock:
            if steps:
                steps.pop()()
        put(self, object, data)

    monkeypatch.setattr(SignedRepository, "put", interrupted)


def stored(fleet, action, name, folder):
    tree = action.view["spec"]["inputs"][name].removeprefix("tree:")
    with storage.open_repository(fleet._session) as repository:
        download(read_manifest(repository, tree), repository, folder)
    return files_in(folder)


@on_both_storages
def test_an_input_is_stored_whole_whatever_its_names_and_ignore_files(fleet, corpus, tmp_path):
    write_files(corpus, {os.fsdecode(b"caf\xe9 \n.txt"): "odd", "__pycache__/a.pyc": ""})
    write_files(tmp_path / "blobs", {"weights": "linked"})
    (corpus / "outer").symlink_to(tmp_path / "blobs/weights")

    action = fleet.submit("true", inputs=corpus)

    assert stored(fleet, action, "corpus", tmp_path / "back") == files_in(corpus) | {"outer": b"linked"}


def test_a_sweep_reads_and_sends_its_input_once(fleet, corpus, sent, opened):
    spellings = [corpus, f"{corpus}/", corpus / "deep/.."]
    specs = [{"command": f"echo {n}", "inputs": {"data": spellings[n % 3]}} for n in range(60)]

    actions = fleet.submit_many(specs)

    assert len({action.view["spec"]["inputs"]["data"] for action in actions}) == 1
    assert sorted(opened) == [".gitignore", "big.bin", "deep/small.txt"]
    assert 3 * MIB < sum(sent) < 4 * MIB


@on_both_storages
def test_a_second_submission_reads_and_sends_only_what_has_changed(fleet, corpus, sent, opened, tmp_path):
    fleet.submit("true", inputs=corpus)
    del sent[:], opened[:]

    fleet.submit("true", inputs=corpus)
    assert (sent, opened) == ([], [])

    (corpus / "deep/small.txt").write_text("changed")
    action = fleet.submit("true", inputs=corpus)
    assert set(opened) <= {"deep/small.txt", ".gitignore"}  # which shares its object
    assert sum(sent) < 2000
    assert stored(fleet, action, "corpus", tmp_path / "back") == files_in(corpus)


def test_a_damaged_record_of_an_upload_costs_only_the_reading(fleet, corpus, sent):
    first = fleet.submit("true", inputs=corpus)
    [record] = os.scandir(os.path.join(os.environ["RAYFLEET_HOME"], "uploads"))
    os.truncate(record, record.stat().st_size - 9)
    sent.clear()

    assert fleet.submit("true", inputs=corpus).view["spec"]["inputs"] == first.view["spec"]["inputs"]
    assert sent == []


def test_the_same_id_is_the_same_action_only_with_the_same_content(fleet, corpus, sent, tmp_path):
    copy = write_files(tmp_path / "copy", files_in(corpus))
    (copy / "big.bin").chmod(0o600)
    fleet.submit("true", id="once", inputs={"data": corpus})
    sent.clear()

    assert fleet.submit("true", id="once", inputs={"data": copy}).id == "once"
    (copy / "more").write_text("new")
    with pytest.raises(rayfleet.Conflict, match="another spec"):
        fleet.submit("true", id="once", inputs={"data": copy})
    assert sent == []


def test_a_dry_run_reads_and_sends_nothing(fleet, corpus, sent, opened):
    assert fleet.dry_run([{"command": "true", "gpu_memory": "1GiB", "inputs": corpus}])["start_now"] == 0
    assert (sent, opened) == ([], [])


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"inputs": {"x": "/no/such/folder"}}, r"\[1\]\.inputs\.x: /no/such/folder does not exist"),
        ({"inputs": {"x": "/dev/null"}}, "neither a file nor a folder"),
        ({"inputs": {"x": "a\0b"}}, "cannot be a file's name"),
        ({"inputs": {"../x": "action:a"}}, "leaves the working folder"),
        ({"inputs": {"x": "action:nobody"}}, "nobody"),
        ({"outputs": "/etc"}, "leaves the working folder"),
        ({"gpu_memory": "9TiB"}, "9216GiB|9TiB"),
        ({"secrets": "ABSENT"}, "no secret"),
        ({"code": "/no/such/code"}, "not a folder"),
    ],
)
def test_a_mistake_in_the_last_action_is_refused_before_any_upload(fleet, corpus, sent, mistake, words):
    before = fleet.counts()

    with pytest.raises(rayfleet.InvalidInput, match=words):
        fleet.submit_many([{"command": "true", "inputs": corpus}, {"command": "true", **mistake}])

    assert (sent, fleet.counts()) == ([], before)


def test_an_input_with_a_part_that_cannot_be_read_is_refused_naming_it(fleet, corpus):
    (corpus / "deep/gone").symlink_to("/no/such/file")

    with pytest.raises(rayfleet.InvalidInput, match=r"inputs\.corpus: cannot read .*deep/gone"):
        fleet.submit("true", inputs=corpus)


def test_a_restart_uploads_a_changed_input_unless_it_has_a_mistake(fleet, corpus, sent, tmp_path):
    action = fleet.submit("true", inputs={"data": corpus / "deep"})
    sent.clear()

    with pytest.raises(rayfleet.InvalidInput, match="no secret"):
        action.restart(inputs={"data": corpus}, secrets="ABSENT")
    assert sent == []

    action.restart(inputs={"data": corpus})
    assert stored(fleet, action, "data", tmp_path / "back") == files_in(corpus)


def test_a_service_changes_with_the_content_of_its_input(fleet, corpus):
    spec = {"name": "reader", "command": "true", "inputs": corpus, "autoscaling": {"initial_scale": 0}}
    service = fleet.services.deploy(spec)

    assert fleet.services.dry_run(spec)["change"] == "none"
    (corpus / "more").write_text("new")
    assert fleet.services.dry_run(spec)["change"] == "new version"
    service.delete()


def grow(file):
    with file.open("ab") as opened:
        opened.write(b"more")


@pytest.mark.parametrize("change", [grow, os.unlink, lambda file: file.write_bytes(bytes(3 * MIB))])
def test_a_file_that_changes_during_its_upload_is_named(fleet, corpus, monkeypatch, change):
    before = fleet.counts()
    before_the_first_object(monkeypatch, lambda: change(corpus / "big.bin"))

    with pytest.raises(rayfleet.FleetError, match=r"big\.bin changed while it was being sent"):
        fleet.submit("true", inputs=corpus)

    assert fleet.counts() == before


@on_both_storages
def test_an_upload_rides_out_a_restart_of_the_scheduler(rig, fleet, corpus, monkeypatch, tmp_path):
    starting = threading.Timer(0.3, rig.start_scheduler)
    before_the_first_object(monkeypatch, lambda: (rig.stop_scheduler(), starting.start()))

    action = fleet.submit("true", inputs=corpus)

    starting.join()
    assert stored(fleet, action, "corpus", tmp_path / "back") == files_in(corpus)


def test_an_early_input_is_kept_while_a_later_one_is_sent(rig, fleet, corpus, monkeypatch):
    monkeypatch.setattr(storage, "RENEW_SECONDS", 0.02)
    early = fleet.submit("true", inputs=corpus).view["spec"]["inputs"]["corpus"].removeprefix("tree:")
    (late := corpus.with_name("late")).write_text(str(corpus))
    library = rig.runtime.library
    find_tree = library.find_tree
    asked = []
    monkeypatch.setattr(library, "find_tree", lambda tree: asked.append(tree) or find_tree(tree))
    before_the_first_object(monkeypatch, lambda: until(lambda: asked.count(early) > 3, "renewals"))

    assert fleet.submit("true", inputs=[corpus, late]).view["spec"]["inputs"]["corpus"] == f"tree:{early}"


def test_progress_is_told_only_to_a_caller_who_asks(fleet, corpus, capfd):
    reports = []

    fleet.submit("true", inputs=corpus, progress=reports.append)
    fleet.submit("true", inputs=corpus)

    total = sum(map(len, files_in(corpus).values()))
    assert (reports[0].done, reports[-1].done, reports[-1].total) == (0, total, total)
    assert str(reports[-1]) == "Sending corpus: 3MiB of 3MiB"
    assert capfd.readouterr() == ("", "")


class AsThroughRay:
    """Hands requests to the API as the scheduler's actor does."""

    def __init__(self, rig):
        self._rig = rig

    def send(self, method, target, headers, body, timeout):
        return Reply(*self._rig.call(self._rig.assembly.api.handle, method, target, headers, body))

    def close(self):
        pass


@on_both_storages
@pytest.mark.parametrize("way", ["tls", "ray"])
def test_bytes_travel_both_ways_for_a_team_member_and_for_a_job_on_a_worker(rig, corpus, tmp_path, way):
    (corpus / "pieces").write_bytes(noise(PIECE_BYTES + 1, ord(way[0])))
    if way == "tls":
        url = f"https://127.0.0.1:{rig.config.settings.listen.port}"
        fleet = rayfleet.connect(url, token=rig.fleet.create_token("ada")["token"])
    else:
        fleet = Fleet(Session(AsThroughRay(rig)), rig.fleet._about)
    before = rig.bucket and rig.bucket.uploaded

    with fleet:
        action = fleet.submit("true", inputs=corpus)

        assert stored(fleet, action, "corpus", tmp_path / "back") == files_in(corpus)
    assert not rig.bucket or rig.bucket.uploaded - before > PIECE_BYTES


def test_an_input_that_the_storage_cannot_take_is_refused_with_the_fix(corpus, tmp_path):
    with fleet_without_capacity(tmp_path, retention={"size": "1MiB"}) as rig:
        with pytest.raises(NoRoom, match=r"retention\.size"):
            rig.fleet.submit("true", inputs=corpus)

        assert rig.fleet.actions() == []


def test_an_input_that_no_disk_could_take_is_refused_unread(tmp_path, opened):
    (huge := tmp_path / "huge").touch()
    os.truncate(huge, 2**43)
    with one_node_fleet(tmp_path) as rig:
        rig.fleet.submit("true").wait(60)  # then the node has told of its disk

        with pytest.raises(rayfleet.ActionTooLarge, match="largest disk"):
            rig.fleet.submit("true", inputs=huge)

    assert opened == []
