import platform
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from rayfleet.errors import InvalidInput
from rayfleet_actors.agent.tracker import Watch, local_cards
from rayfleet_actors.protocol.messages import AttemptKey
from rigs.nvml import FakeCard

A, B = AttemptKey("a", 1), AttemptKey("b", 1)
GIB = 2**30


@pytest.mark.parametrize("old", [False, True])
def test_a_card_offers_its_memory_less_the_drivers_own_and_some_headroom(driver, track, old):
    nvml = driver(FakeCard(15360, reserved_mib=440, utilization=7), old=old)

    node = track().sample().node

    [card] = node.cards
    assert (card.uuid, card.model, card.capacity_mib) == (nvml.cards[0].uuid, "Tesla T4", 15360 - 440 - 64)
    assert (card.used_mib, card.foreign_mib, card.utilization, card.problem) == (0, 0, 7, None)
    assert (node.driver, node.architecture) == ("470.256.02" if old else "570.133.20", platform.machine())


def test_an_old_driver_does_not_take_a_running_process_for_its_own_reservation(driver, track, spawn):
    driver(FakeCard(15360, reserved_mib=440), old=True).hold(spawn().pid, 500)

    [card] = track().sample().node.cards

    assert (card.capacity_mib, card.foreign_mib) == (15360 - 440 - 64, 500)


def test_a_machine_with_no_driver_has_no_cards_and_no_problem(driver, track):
    driver(error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    node = track().sample().node

    assert (node.cards, node.driver, node.problem) == ([], None, None)
    assert local_cards() == ([], None)


def test_a_driver_mismatch_is_reported_on_each_expected_card_until_it_is_mended(driver, track):
    nvml = driver(FakeCard(), FakeCard(), error=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    tracker = track(2)

    node = tracker.sample().node
    assert [("reboot" in card.problem, card.capacity_mib) for card in node.cards] == [(True, 0)] * 2
    assert node.problem is None  # work that needs no card goes on
    assert "differ in version" in local_cards()[1]

    nvml.set_error(0)
    assert [(card.uuid, card.problem) for card in tracker.sample().node.cards] == [
        (card.uuid, None) for card in nvml.cards
    ]


@pytest.mark.parametrize(
    ("state", "words"), [("mig", "MIG mode"), ("prohibited", "forbids"), ("exclusive", "one process")]
)
def test_a_card_that_cannot_be_shared_says_why_and_the_others_are_offered(driver, track, state, words):
    driver(FakeCard(state=state), FakeCard())

    unusable, fine = track().sample().node.cards

    assert words in unusable.problem
    assert (fine.problem, fine.capacity_mib) == (None, 16320)


def test_a_lost_card_ends_its_own_actions_and_the_other_carries_on(driver, track):
    nvml = driver(FakeCard(), FakeCard())
    watches = [
        Watch(key, [{"uuid": nvml.cards[index].uuid, "index": index, "memory_mib": 1024}])
        for index, key in enumerate((A, B))
    ]
    tracker = track()
    tracker.sample(watches)

    nvml.change(0, state="lost")

    for sample in (tracker.sample(watches), track().sample(watches)):  # the second, after a restart
        assert "GPU is lost" in sample.node.cards[0].problem
        assert "GPU is lost" in sample.attempts[A].gpu_lost
        assert sample.attempts[A].usage["gpu_memory_mib"] is None
        assert (sample.node.cards[1].problem, sample.attempts[B].gpu_lost) == (None, None)
    assert tracker.sample().node.cards[0].uuid == nvml.cards[0].uuid


def test_unified_memory_is_counted_once(driver, track, monkeypatch):
    driver(FakeCard(model="Orin", state="unified"))
    machine = SimpleNamespace(total=32 * GIB, available=20 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)

    node = track().sample().node

    assert (node.cards[0].capacity_mib, node.memory_mib) == (24 * 1024, 8 * 1024)
    assert (node.cards[0].foreign_mib, node.cards[0].problem) == (4 * 1024, None)


@pytest.mark.parametrize(
    ("variable", "listed", "offered"),
    [
        ("0,2", None, [0, 2]),
        (" 2, 0 ", None, [0, 2]),
        ("ALL", None, [0, 1, 2]),
        ("none", None, []),
        ("", [1], [1]),
        ("0,1", [1, 2], [1]),
    ],
)
def test_cards_can_be_left_out(driver, track, monkeypatch, variable, listed, offered):
    driver(FakeCard(), FakeCard(), FakeCard())
    monkeypatch.setenv("GPUS", variable)

    node = track(fleet={"cards": {"gpu": listed}} if listed else {}).sample().node

    assert [card.index for card in node.cards] == offered


def test_a_misspelt_choice_of_cards_offers_none_and_says_why(driver, track, monkeypatch):
    driver()
    monkeypatch.setenv("GPUS", "first")

    assert "GPUS=0,2" in track(1).sample().node.cards[0].problem
    with pytest.raises(InvalidInput, match="GPUS=0,2"):
        local_cards()


def test_simulated_cards_are_stable_distinct_and_wholly_allocatable(track):
    def cards(node):
        return track(2, node=node, local=True, simulated=True).sample().node.cards

    assert cards("one") == cards("one")
    assert len({card.uuid for card in cards("one") + cards("two")}) == 4
    assert {(card.capacity_mib, card.simulated, card.used_mib) for card in cards("one")} == {
        (16384, True, None)
    }


def test_a_local_node_has_its_types_size_and_no_cards_unless_its_type_has(driver, track):
    driver()

    node = track(local=True).sample().node

    assert (node.cpus, node.memory_mib, node.cards) == (48, 4096, [])
    assert len(track(1, local=True).sample().node.cards) == len(local_cards()[0]) == 1


@pytest.mark.parametrize("setting", ["disk_threshold", "memory_threshold"])
def test_a_node_past_a_threshold_says_so(track, setting):
    assert track(local=True).sample().node.problem is None
    assert setting in track(local=True, fleet={setting: 1e-9}).sample().node.problem
