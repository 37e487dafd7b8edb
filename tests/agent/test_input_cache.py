"""What a node fetches, keeps and evicts of inputs."""

import os
import socket
import threading
from contextlib import suppress

import pytest

from rayfleet.specs.units import MIB
from rayfleet_actors.agent import cleanup
from rayfleet_actors.agent.inputs import cache, entries, meter, trees
from rayfleet_actors.protocol.data import Input
from rigs.agent import Node
from rigs.disks import small_disk
from rigs.repository import noise, write_files
from rigs.sources import Site
from rigs.waiting import until

slow = pytest.mark.slow
WRITE_ANYWAY = "chmod u+w in in/a; echo poison > in/a; touch in/extra"


def stored(node, name="in", **sizes):
    """An input whose files have these sizes in MiB. Their contents follow from their names."""
    files = {file: noise(int(size * MIB), seed=file) for file, size in sizes.items()}
    return Input(name, node.head.store(files), size=sum(map(len, files.values())))


def fetched_mib(node):
    """What has travelled since this was last asked."""
    fetched = node.head.repository.fetched
    node.head.repository.reset_counts()
    return round(fetched / MIB)


def cached(node):
    node.call(node.agent._monitor.sample())
    return node.agent._monitor.node.cached


@pytest.fixture
def small(tmp_path):
    """A node that has room for 18 MiB."""
    with small_disk(tmp_path / "disk", 20 * MIB) as disk, Node(disk / "node", disk_threshold=0.9) as node:
        yield node


@slow
def test_attempts_fetch_an_input_once_and_of_a_new_version_only_what_changed(node):
    first = stored(node, a=2, b=1)
    keys = [node.launch("cat in/a in/b | wc -c", inputs=[first]) for _ in range(3)]
    assert {node.log(node.ended(key).key) for key in keys} == {f"{3 * MIB}\n"}
    assert fetched_mib(node) == 3

    second = stored(node, a=2, c=1)

    assert node.output("ls in", inputs=[second]) == "a\nc\n"
    assert fetched_mib(node) == 1
    assert cached(node) == [second.tree, first.tree]


@slow
def test_a_new_agent_knows_the_cache_and_reports_only_the_latest_of_it(node, monkeypatch):
    inputs = [Input(name, node.head.store({"a": name})) for name in "abc"]
    for each in (*inputs, inputs[0]):
        node.output("true", inputs=[each])
    monkeypatch.setattr(cache, "MOST_REPORTED", 2)

    node.close_agent()
    node.start_agent()

    assert node.status.cached == [inputs[0].tree, inputs[2].tree]
    node.head.down = True
    assert node.output("cat b/a", inputs=[inputs[1]]) == "b"


@slow
@pytest.mark.parametrize("ending", ["stop", "agent"])
def test_a_broken_fetch_shows_how_far_it_is_and_resumes(node, ending, monkeypatch):
    monkeypatch.setattr(meter, "SAY_SECONDS", 0.02)
    large = stored(node, a=32)
    node.head.repository.breaks_after = 2  # the manifest, and one of the two pieces
    key = node.launch("true", inputs=[large])
    node.wait(key, lambda status: status.reason == "fetching its inputs: 16MiB of 32MiB")
    if ending == "stop":
        assert node.stop(key).outcome == "stopped"
    else:
        node.close_agent()
        node.start_agent()
    assert cached(node) == []
    node.head.repository.breaks_after = None
    fetched_mib(node)

    assert node.output("wc -c < in/a", inputs=[large]) == f"{32 * MIB}\n"
    assert fetched_mib(node) == 16


@slow
def test_an_input_that_hangs_holds_up_neither_the_others_nor_other_attempts(node):
    with Site(b"x" * 1000) as site:
        site.silent_from = 0
        quick = Input("quick", node.head.store({"a": "a"}))
        keys = [
            node.launch("true", inputs=[Input("hangs", url=f"{site.url}/file"), quick]) for _ in range(12)
        ]

        until(lambda: site.requests >= 12 and cached(node) == [quick.tree])
        assert node.output("cat quick/a", inputs=[quick]) == "a"
        assert {node.stop(key).outcome for key in keys} == {"stopped"}


@slow
def test_a_write_to_an_input_is_told_and_poisons_no_later_attempt(node):
    given = stored(node, a=1, b=2)
    writer = node.run(WRITE_ANYWAY, inputs=[given])
    fetched_mib(node)

    later = node.run("ls in; wc -c < in/a", inputs=[given])

    assert writer.notices == ["its input in was changed while it ran; inputs are read-only, so use a copy"]
    assert later.notices == ["its input in had been changed on the node, and is fetched again"]
    assert node.log(later.key) == f"a\nb\n{MIB}\n"
    assert fetched_mib(node) == 1


@slow
def test_a_running_writer_poisons_neither_a_spare_tree_nor_the_next_version(node, monkeypatch):
    monkeypatch.setattr(entries, "LARGE_FROM_FILES", 1)
    first = Input("in", node.head.store({"a": "sevens!", "b": "1"}))
    second = Input("in", node.head.store({"a": "sevens!", "b": "2"}))
    writer = node.launch(
        "chmod u+w in/a; echo poison > in/a; chmod u-w in/a; echo done; sleep 600", inputs=[first]
    )
    node.printed(writer, "done")
    until(lambda: list(node.state.rglob("spare-*")))

    assert node.output("cat in/a", inputs=[second]) == "sevens!"
    assert node.output("cat in/a", inputs=[first]) == "sevens!"


@slow
def test_a_large_input_is_lent_without_linking_its_files_again(node, monkeypatch):
    monkeypatch.setattr(entries, "LARGE_FROM_FILES", 2)
    given = Input("in", node.head.store({"deep/a": "a", "b": "b"}))
    node.running(node.launch("sleep 600", inputs=[given]))
    until(lambda: list(node.state.rglob("spare-*")))

    def refuse(*_):
        raise OSError("it was linked again")

    monkeypatch.setattr(trees, "link_tree", refuse)

    assert [node.output("cat in/deep/a; stat -c %a in", inputs=[given]) for _ in range(3)] == ["a555\n"] * 3


@slow
def test_a_large_input_is_checked_at_a_start_only_if_a_process_could_have_changed_it(node, monkeypatch):
    monkeypatch.setattr(entries, "LARGE_FROM_FILES", 2)
    given = Input("in", node.head.store({"a": "a", "b": "b"}))
    node.output("true", inputs=[given])
    checked = []
    real = trees.fingerprint
    monkeypatch.setattr(trees, "fingerprint", lambda top: checked.append(top) or real(top))

    writer = node.launch(f"{WRITE_ANYWAY}; echo done; sleep 600", inputs=[given])
    node.printed(writer, "done")
    assert checked == []

    assert node.output("cat in/a", inputs=[given]) == "a"
    assert "was changed while it ran" in node.stop(writer).notices[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda top: (top / "d/a").write_text("b"),
        lambda top: (top / "d/a").chmod(0o600),
        lambda top: (top / "d/a").rename(top / "a"),
        lambda top: (top / "d/new").mkdir(),
        lambda top: (top / "d/a").unlink(),
    ],
)
def test_a_fingerprint_is_shared_by_a_linked_tree_and_shows_any_change(tmp_path, change):
    source = write_files(tmp_path / "source", {"d/a": "a", os.fsdecode(b"\xff\n"): ""})
    (source / "link").symlink_to("/nowhere")
    os.utime(source / "d/a", (1, 1))
    before = trees.fingerprint(str(source))

    trees.link_tree(str(source), str(tmp_path / "linked"), threading.Event())

    assert trees.fingerprint(str(tmp_path / "linked")) == before
    change(source)
    assert trees.fingerprint(str(source)) != before


@slow
def test_room_is_made_oldest_first_and_never_from_an_input_in_use(small):
    busy, older, newer, large = stored(small, a=5), stored(small, b=4), stored(small, c=4), stored(small, d=7)
    small.running(small.launch("sleep 600", inputs=[busy]))
    for each in (older, newer):
        small.apply(forget=[small.run("true", inputs=[each]).key])
    until(lambda: len(list(small.state.glob("agent/workspaces/*.folders"))) == 0)
    small.close_agent()
    small.start_agent()

    small.output("true", inputs=[large])

    assert set(cached(small)) == {busy.tree, newer.tree, large.tree}


@slow
def test_an_input_that_cannot_fit_is_refused_with_the_numbers_and_evicts_nothing(small):
    kept = stored(small, a=4)
    small.apply(forget=[small.run("true", inputs=[kept]).key])
    fetched_mib(small)

    status = small.run("true", inputs=[stored(small, "corpus", b=19)])

    assert status.outcome == "launch_failed"
    assert "input corpus: it needs 19MiB of disk" in status.reason and "room for 17MiB" in status.reason
    assert fetched_mib(small) == 0 and cached(small) == [kept.tree]
    small.call(small.agent._cleaner.tidy())
    assert cached(small) and small.agent._monitor.node.data_room_mib == 17


@slow
def test_a_download_of_unknown_size_ends_before_it_has_filled_the_disk(small):
    def send_without_end():
        with suppress(OSError):
            while True:
                with server.accept()[0] as client, suppress(ConnectionError):
                    client.recv(4096)
                    client.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
                    while True:
                        client.sendall(bytes(2**16))

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=send_without_end, daemon=True).start()

        status = small.run("true", inputs=[Input("x", url=f"http://127.0.0.1:{server.getsockname()[1]}/x")])

    assert "input x: it needs" in status.reason and "disk_threshold of 90%" in status.reason


@slow
def test_inputs_that_are_fetched_at_once_are_not_promised_the_same_room(small):
    status = small.run("true", inputs=[stored(small, "one", a=10), stored(small, "two", b=10)])

    assert "it needs 10MiB of disk" in status.reason


@slow
def test_a_new_version_needs_room_only_for_what_changed_or_else_takes_the_old_ones(small):
    for version in (stored(small, a=12, b=1), stored(small, a=12, c=1)):
        small.output("true", inputs=[version])
    assert fetched_mib(small) == 14 and len(cached(small)) == 2

    other = stored(small, c=1, d=14)

    # The ended attempts are not forgotten, and must not keep the files from going.
    assert small.output("ls in", inputs=[other]) == "c\nd\n"
    assert cached(small) == [other.tree]


@slow
def test_tidying_a_full_disk_takes_only_unused_inputs(node, monkeypatch):
    busy, idle = stored(node, a=0.1), stored(node, b=0.1)
    node.running(node.launch("sleep 600", inputs=[busy]))
    node.output("true", inputs=[idle])
    node.call(node.agent._cleaner.tidy())
    assert len(cached(node)) == 2

    monkeypatch.setattr(cleanup, "fullness", lambda path: 0.99)
    node.call(node.agent._cleaner.tidy())

    assert cached(node) == [busy.tree]


@slow
def test_an_attempt_goes_to_the_disk_that_has_its_input_or_else_room_for_it(tmp_path, monkeypatch):
    with small_disk(tmp_path / "root", 10 * MIB) as root, small_disk(tmp_path / "data", 30 * MIB) as data:
        monkeypatch.setenv("RAYFLEET_WORKSPACE_DISKS", str(data))
        with Node(root / "node", local_cloud=False) as node:
            little, large = stored(node, a=1), stored(node, b=15)

            where = [node.output("cd in; pwd -P", inputs=[each]) for each in (little, large, little)]

            assert [path.startswith(str(data)) for path in where] == [False, True, False]
            assert fetched_mib(node) == 16
        assert list(data.iterdir()) == []
