import sys
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayfleet.specs.settings import FleetSettings
from rayfleet_actors.agent.supervisor.family import tag_of
from rayfleet_actors.agent.tracker import Verdict, Watch, judge
from rayfleet_actors.agent.tracker.attribution import share_out
from rayfleet_actors.agent.tracker.cards import Card
from rayfleet_actors.agent.tracker.nvml import DeviceReading
from rayfleet_actors.protocol.messages import AttemptKey
from rigs.nvml import FakeCard
from rigs.waiting import until

A, B = AttemptKey("a", 1), AttemptKey("b", 1)
NO_SUCH_PID = 2**22 + 1
AT_ONCE = FleetSettings.parse({"overrun_grace": 0})


def on(nvml, mib, *cards):
    return [{"uuid": nvml.cards[index].uuid, "index": index, "memory_mib": mib} for index in cards or [0]]


def test_an_action_is_charged_for_all_of_its_processes_on_all_cards(driver, track, spawn):
    nvml = driver(FakeCard(), FakeCard())
    root = spawn("sh", "-c", "sleep 600 & echo $!; cat")
    child = int(root.stdout.readline())
    for pid, mib, card in ((root.pid, 1000, 0), (child, 500, 0), (child, 300, 1), (spawn().pid, 12288, 1)):
        nvml.hold(pid, mib, card)

    sample = track().sample([Watch(A, on(nvml, 2048, 0, 1), root.tag)])

    reading = sample.attempts[A]
    assert reading.used_by_card == {nvml.cards[0].uuid: 1500, nvml.cards[1].uuid: 300}
    assert (reading.usage["gpu_memory_mib"], reading.usage["card_memory_mib"]) == (1800, 1500)
    assert [(card.used_mib, card.foreign_mib) for card in sample.node.cards] == [(1500, 0), (12588, 12288)]


@pytest.mark.parametrize("escape", ["env -i", "setsid", "setsid env -i"])
def test_an_orphan_still_counts_without_its_session_or_its_environment(driver, track, spawn, escape):
    nvml = driver()
    marks = {"RAYFLEET_NODE_ID": "node-1", "RAYFLEET_ACTION_ID": "a", "RAYFLEET_ATTEMPT": "1"}
    orphan = f"{escape} sh -c 'echo $$; read line' <&3 &"
    root = spawn("sh", "-c", f"exec 3<&0; ({orphan}); echo 0; cat", env=marks)
    nvml.hold(max(int(root.stdout.readline()) for _ in range(2)), 700)
    # Of another node, with the same name and variables.
    nvml.hold(spawn(env=marks, tag=tag_of("0123456789abcdef", "a.1")).pid, 900)

    sample = track().sample([Watch(A, on(nvml, 1024), root.tag)])

    assert (sample.attempts[A].usage["gpu_memory_mib"], sample.node.cards[0].foreign_mib) == (700, 900)


def test_a_pid_that_cannot_be_mapped_is_charged_to_none_and_is_not_counted_twice(driver, track, spawn):
    nvml = driver()
    mine, blind = spawn(), spawn()
    nvml.hold(mine.pid, 100)
    nvml.hold(NO_SUCH_PID, 5000, ghost=True)
    watches = [Watch(A, on(nvml, 1024), mine.tag), Watch(B, on(nvml, 4096), blind.tag)]

    sample = track().sample(watches)

    assert [sample.attempts[key].usage["gpu_memory_mib"] for key in (A, B)] == [100, None]
    assert sample.node.cards[0].foreign_mib == 5000 - 4096
    assert not judge(Verdict(), watches, sample.attempts, AT_ONCE, now=0).stop


def test_use_that_nvml_does_not_give_is_unknown_and_nothing_is_ended_for_it(driver, track, spawn):
    nvml, process = driver(), spawn()
    nvml.hold(process.pid, 9000, listed=False)
    watches = [Watch(A, on(nvml, 1024), process.tag)]

    sample = track().sample(watches)

    assert sample.attempts[A].usage["gpu_memory_mib"] is sample.attempts[A].peak["gpu_memory_mib"] is None
    assert sample.node.cards[0].foreign_mib == 9000 - 1024
    assert not judge(Verdict(), watches, sample.attempts, AT_ONCE, now=0).stop


def test_a_driver_that_lists_no_process_leaves_use_unknown(driver, track, spawn):
    nvml = driver(FakeCard(unlisted_mib=3000))

    sample = track().sample([Watch(A, on(nvml, 4096), spawn().tag)])

    assert (sample.attempts[A].usage["gpu_memory_mib"], sample.node.cards[0].foreign_mib) == (None, 0)


def test_a_client_of_mps_is_charged_like_any_process(driver, track, spawn):
    nvml, process = driver(FakeCard(state="mps")), spawn()
    nvml.hold(process.pid, 800)

    assert track().sample([Watch(A, on(nvml, 1024), process.tag)]).attempts[A].usage["gpu_memory_mib"] == 800


def test_the_peak_outlasts_the_use_and_a_restart(driver, track, spawn):
    nvml, process, tracker = driver(), spawn(), track()
    watch = Watch(A, on(nvml, 4096), process.tag)
    for mib in (3000, 0):
        nvml.hold(process.pid, mib)
        reading = tracker.sample([watch]).attempts[A]

    assert (reading.usage["gpu_memory_mib"], reading.peak["gpu_memory_mib"]) == (0, 3000)
    restarted = track().sample([Watch(A, watch.slices, process.tag, peak=reading.peak)])
    assert restarted.attempts[A].peak["gpu_memory_mib"] == 3000


def test_utilisation_is_the_actions_own_where_nvml_gives_it_else_the_cards(driver, track, spawn):
    nvml, process, tracker = driver(FakeCard(utilization=90)), spawn(), track()
    seen = []
    for own in (-1, 30, -1):
        nvml.hold(process.pid, 100, utilization=own)
        reading = tracker.sample([Watch(A, on(nvml, 1024), process.tag)]).attempts[A]
        seen.append((reading.usage["gpu_utilization"], reading.usage["gpu_utilization_of"]))

    assert seen == [(90, "card"), (30, "action"), (90, "card")]
    assert (reading.peak["gpu_utilization"], reading.peak["gpu_utilization_of"]) == (30, "action")


def test_memory_that_forked_workers_share_counts_once(track, spawn):
    program = "import os; data = b'x' * 2**26; os.fork(); os.fork(); os.write(1, b'\\n'); os.read(0, 1)"
    root = spawn(sys.executable, "-S", "-c", program)
    for _ in range(4):
        root.stdout.readline()

    assert 64 <= track().sample([Watch(A, tag=root.tag)]).attempts[A].usage["memory_mib"] < 100


def test_cpu_time_counts_even_when_its_child_came_and_went_between_samples(track, spawn):
    burn = f"{sys.executable} -S -c 'import time\nwhile time.process_time() < 0.2: pass'"
    root = spawn("sh", "-c", f"read go; {burn}; echo; read end")
    tracker, watch = track(injected={"clock": count().__next__}), Watch(A, tag=root.tag)
    assert tracker.sample([watch]).attempts[A].usage["cpus"] is None

    print(file=root.stdin, flush=True)
    root.stdout.readline()

    assert tracker.sample([watch]).attempts[A].usage["cpus"] == pytest.approx(0.25, abs=0.1)


def test_an_action_whose_processes_are_gone_reads_as_unknown(track, spawn):
    process, tracker = spawn(), track()
    watch = Watch(A, tag=process.tag)
    until(lambda: tracker.sample([watch]).attempts[A].usage["memory_mib"])
    process.communicate()

    reading = tracker.sample([watch]).attempts[A]

    assert reading.usage == {"cpus": None, "memory_mib": None}
    assert reading.peak["memory_mib"] > 0


@given(st.lists(st.tuples(st.sampled_from([A, B, None, "unseen"]), st.integers(1, 3000), st.booleans())))
def test_all_memory_in_use_is_covered_by_a_slice_a_measurement_or_the_foreign_figure(holders):
    listing = {pid: mib if listed else None for pid, (_, mib, listed) in enumerate(holders)}
    owners = {pid: owner for pid, (owner, _, _) in enumerate(holders) if owner != "unseen"}
    used = sum(mib for _, mib, _ in holders)
    card = Card("u", 0, "T4", 16320, 16384, used, reading=DeviceReading(processes=listing))
    watches = [Watch(key, [{"uuid": "u", "index": 0, "memory_mib": 2048}]) for key in (A, B)]

    shares = share_out(card, watches, owners)

    assert shares.foreign + sum(max(2048, shares.used.get(key, 0)) for key in (A, B)) >= used
    assert shares.foreign + sum(shares.used.values()) <= used
    for key, mib in shares.used.items():
        assert mib <= sum(held for owner, held, _ in holders if owner == key)
