"""Objects that someone has deleted behind the head's back are asked for again."""

import pytest

import rayfleet
from rayfleet.storage.manifests import digest_of
from rayfleet_actors.head.artifacts.layout import object_name
from rigs.fleet import InProcessFleet
from rigs.library import Upload

FIRST = Upload(model=b"first", vocabulary=b"shared")
SECOND = Upload(model=b"second", vocabulary=b"shared")


def lose(world, content):
    world.objects.delete([object_name(digest_of(content))])
    world.wait(world.library.take_stock())


def test_a_lost_object_is_reported_and_asked_for_again(world, caplog):
    world.ended("train", FIRST)

    lose(world, b"shared")

    assert "1 stored objects are missing" in caplog.text
    assert digest_of(b"shared") in world.put(SECOND)


def test_an_input_with_a_lost_object_is_not_found_until_it_has_been_sent_again(world):
    world.commit(FIRST)
    lose(world, b"shared")
    assert world.find(FIRST.tree) is None

    world.commit(FIRST)

    assert world.files(FIRST.tree)["outputs/vocabulary"] == b"shared"


def test_what_is_left_of_outputs_can_still_be_fetched(world):
    world.ended("train", FIRST)

    lose(world, b"shared")

    assert world.find(FIRST.tree) == FIRST.manifest
    assert world.get(digest_of(b"first")) == b"first"


@pytest.mark.slow
def test_submitting_again_repairs_an_input_whose_loss_has_failed_an_action(tmp_path):
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    contents = {"one": b"1" * 5 * 2**20, "two": b"2" * 5 * 2**20, "small": b"3"}
    for name, content in contents.items():
        (corpus / name).write_bytes(content)
    fields = {"command": "cat corpus/* | wc -c", "inputs": {"corpus": str(corpus)}, "cpus": 0.1}
    with InProcessFleet(tmp_path / "fleet") as rig, rayfleet.connect(rig.url, token=rig.token) as fleet:
        gate = fleet.submit("sleep 600", cpus=0.1)
        first = fleet.submit(**fields, after=gate)
        rig.runtime.objects.delete([object_name(digest_of(content)) for content in contents.values()])
        gate.restart(command="true")
        first.wait(120)
        assert first.view["state"] == "failed"

        second = fleet.submit(**fields)
        second.wait(120)

        assert list(second.logs()) == [str(sum(map(len, contents.values())))]
