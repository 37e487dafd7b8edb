"""An action that holds more memory than it reserved. The node's memory is made up, so none runs short."""

import os
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from rayfleet_actors.agent import fitness
from rayfleet_actors.agent import node as node_module
from rayfleet_actors.agent.supervisor.folders import NodeFolder, supervisor_pid
from rayfleet_actors.agent.tracker import Watch, memory, sampler
from rayfleet_actors.protocol.messages import AttemptKey
from rigs.agent import pids_of, unique_sleep
from rigs.waiting import until

MIB = 2**20


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    machine = SimpleNamespace(total=1000 * MIB, available=500 * MIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(node_module, "SAMPLE_SECONDS", 0.05)
    monkeypatch.setattr(sampler, "_HELD_EVERY", 0.2)  # a first look can come while it is still allocating
    return machine


def holder(node, setup, **fields):
    program = f"import mmap, os, time\n{setup}\nprint('ready'); time.sleep(600)"
    key = node.launch([sys.executable, "-S", "-c", program], **fields)
    node.printed(key, "ready")
    return key


def holding(mib):
    return f"held = b'x' * {mib * MIB}"


def after_more_samples(node, key):
    seen = len(node.history[key])
    until(lambda: len(node.history[key]) > seen + 4)
    return node.statuses[key]


def test_a_process_far_over_its_memory_gets_one_notice_and_runs_on_while_there_is_room(node):
    key = holder(node, holding(160), memory="16MiB")

    node.wait(key, lambda status: status.notices)

    status = after_more_samples(node, key)
    assert status.phase == "running" and len(status.notices) == 1
    assert "but reserved 16MiB; raise memory" in status.notices[0]


def test_pages_that_workers_share_count_once_and_a_mapped_file_not_at_all(node, machine, tmp_path):
    (tmp_path / "data").write_bytes(b"")
    os.truncate(tmp_path / "data", 200 * MIB)
    mapping = f"data = mmap.mmap(os.open({str(tmp_path / 'data')!r}, 0), 0, prot=1); data[::4096]"
    forked = holder(node, f"{holding(60)}; os.fork(); os.fork()", memory="100MiB")
    mapped = holder(node, mapping, memory="32MiB")

    machine.available = 10 * MIB

    for key in (forked, mapped):
        status = after_more_samples(node, key)
        assert (status.phase, status.notices) == ("running", [])


def test_when_the_node_runs_short_the_one_furthest_over_goes_and_not_the_largest(node, machine):
    largest = holder(node, holding(120), memory="115MiB")
    over = holder(node, holding(70), memory="16MiB")

    machine.available = 10 * MIB

    status = node.ended(over)
    assert status.outcome == "out_of_memory" and "ran short of memory" in status.reason
    assert after_more_samples(node, largest).phase == "running"  # it is over, but by too little to help


@pytest.mark.slow
def test_a_container_that_reserved_nothing_goes_too(containers, machine):
    key = containers.launch("head -c 60000000 /dev/zero > /dev/shm/held; echo ready; sleep 600")
    containers.printed(key, "ready")

    machine.available = 10 * MIB

    status = containers.ended(key)
    assert status.outcome == "out_of_memory" and "reserved none; set memory" in status.reason


def test_the_kernel_would_kill_an_action_before_the_supervisor(either):
    def score(pid):
        return int(Path(f"/proc/{pid}/oom_score_adj").read_text())

    either.running(either.launch(f"{(sleep := unique_sleep())}; true"))
    child = until(lambda: pids_of(sleep))[0]

    until(lambda: score(child) > score(supervisor_pid(NodeFolder(either.state))))


def test_a_process_that_the_kernel_kills_for_lack_of_memory_is_told_so(node, monkeypatch):
    monkeypatch.setattr(fitness, "LEAST_VICTIM_MIB", 0)
    monkeypatch.setattr(fitness, "kernels_kills", lambda: 0)
    assert node.run("kill -9 $$").outcome == "exited"

    monkeypatch.setattr(fitness, "kernels_kills", lambda: 2**60)

    assert [node.run(command).outcome for command in ("kill -9 $$", "false")] == ["out_of_memory", "exited"]


def test_nobody_within_their_reservation_is_ever_chosen():
    chance = random.Random(1)
    chosen = 0
    for _ in range(500):
        watches = [Watch(AttemptKey("a", n), reserved_mib=chance.choice([0, 50, 200])) for n in range(4)]
        held = {watch.key: chance.randrange(120) for watch in watches}
        available = chance.randrange(60)
        if choice := memory.furthest_over(watches, held, memory.shortfall(1000, available, 0.95)):
            excess = {watch.key: held[watch.key] - watch.reserved_mib for watch in watches}
            assert available <= 25 and excess[choice[0]] == max(excess.values()) > 0
            chosen += 1
        assert memory.shortfall(1000, available, 1) == 0
    assert chosen


def test_one_that_is_kept_after_it_had_to_go_does_not_shield_the_next(node, machine):
    first = holder(node, holding(90), memory="16MiB", keep_on_failure="1h")
    second = holder(node, holding(70), memory="16MiB")

    machine.available = 10 * MIB

    assert node.ended(second).outcome == "out_of_memory"
    assert node.wait(first, lambda status: status.kept_until).outcome == "out_of_memory"
