"""The driver's own limit on a real agent, real cgroups and a real Docker, over the stand-in driver."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from rayfleet.specs.units import MIB
from rayfleet_actors.agent.limiter import driver, driver_cgroups
from rayfleet_actors.agent.limiter.driver_cgroups import NoDriverLimit
from rayfleet_actors.agent.limiter.turns import Turns
from rayfleet_actors.agent.supervisor.folders import NodeFolder
from rayfleet_actors.agent.teardown import teardown
from rayfleet_actors.protocol.messages import AttemptKey
from rigs.cuda import FakeCuda
from rigs.limited import CONTEXT_MIB, Workers, launch, lease_on
from rigs.needs import need
from rigs.nvml import FakeCard
from rigs.preload import library
from rigs.waiting import until

pytestmark = pytest.mark.slow

CARD_MIB = 16384


def mounts_of(kind):
    return [Path(each.mountpoint) for each in psutil.disk_partitions(all=True) if each.fstype == kind]


@pytest.fixture
def hierarchy(monkeypatch):
    """This machine's cgroup v2, wherever it is mounted. Its controllers are left as they are."""
    mounts = mounts_of("cgroup2")
    need(mounts and os.access(mounts[0], os.W_OK), "run as root, on a machine that mounts cgroup v2")
    monkeypatch.setattr(driver_cgroups, "MOUNT", mounts[0])
    monkeypatch.setattr(driver_cgroups, "controller", lambda: driver_cgroups.MISC)
    monkeypatch.setattr(driver_cgroups, "enable_controller", lambda: None)
    return mounts[0]


@pytest.fixture
def memory_limits():
    return "work"


@pytest.fixture
def cuda(hierarchy, exits, tmp_path, memory_limits):
    library()
    cards = [FakeCard(CARD_MIB), FakeCard(CARD_MIB)]
    cuda = FakeCuda(tmp_path, cards, context_mib=CONTEXT_MIB, memory_limits=memory_limits)

    @exits.callback
    def remove_what_docker_made_in_cgroup_v1():
        for name in {cgroup.name for cgroup, _, _ in cuda.limits()}:
            for mount in mounts_of("cgroup"):
                driver_cgroups.remove(mount / name)

    return exits.enter_context(cuda)


def cgroups_of(node):
    return driver_cgroups.cgroups_of_node(NodeFolder(node.state).mark)


def test_it_sees_a_card_the_size_of_its_slice_and_gets_no_more_even_with_no_environment(either, cuda):
    key = launch(either, ["env", "-i", *cuda.command("info", "fill=2", "alloc=100")])

    ended = either.ended(key)

    room = 4096 - CONTEXT_MIB
    assert {f"free {room} total 4096", f"filled {room}"} <= set(either.log(key).splitlines())
    assert (ended.outcome, ended.gpu_limit, ended.notices) == ("gpu_out_of_memory", "driver", [])
    assert cuda.peak_mib() == 4096


def test_neither_the_library_nor_a_fraction_is_added(node):
    variables = node.output("env", slices=[node.slice(4096)])

    assert "LD_PRELOAD" not in variables
    assert "XLA_CLIENT_MEM_FRACTION" not in variables


def test_a_command_beside_it_shares_the_limit_also_under_a_later_agent(either, cuda):
    key = launch(either, cuda.command("alloc=3000", "say=ready", "hold"))
    either.printed(key, "ready")
    set_before = len(cuda.limits())

    either.close_agent()
    either.start_agent()

    assert either.running(key).gpu_limit == "driver"
    until(lambda: len(cuda.limits()) > set_before, "the limit to be set again")
    out, _, _ = either.talk(key, command=cuda.command("try=1000", "try=200"))
    assert out.decode().splitlines() == ["refused 1000", "got 200"]


def test_neighbours_have_a_limit_each(node, cuda):
    first = launch(node, cuda.command("fill=2", "hold"))
    node.printed(first, "filled")

    assert node.output(cuda.command("try=3700"), slices=[node.slice(4096)]) == "got 3700\n"


def test_a_card_that_it_was_not_given_has_no_room_for_it(node, cuda):
    key = launch(node, f"CUDA_VISIBLE_DEVICES={cuda.cards[1].uuid} {cuda.program} alloc=2")

    assert node.ended(key).exit_code == 1
    assert cuda.peak_mib(1) == 0


def test_its_limits_are_opened_before_its_cgroup_goes_as_the_driver_never_forgets_them(either, cuda):
    either.ended(launch(either, "true"))

    last = {card: limit for _, card, limit in cuda.limits()}
    assert last == {0: CARD_MIB * MIB, 1: CARD_MIB * MIB}
    assert cgroups_of(either) == []


def test_a_missing_program_is_named_and_leaves_no_cgroup(node):
    key = launch(node, ["no-such-program"])

    assert node.ended(key).exit_code == 127
    assert "no-such-program: No such file" in node.log(key)
    assert cgroups_of(node) == []


def test_a_restarted_container_is_limited_again(start, cuda, in_image):
    node = start(defaults=in_image())
    keys = [AttemptKey("again", number) for number in (1, 2)]
    containers = set()
    for key in keys:
        launch(node, cuda.command("try=5000", "alloc=5000"), key=key, same_container=key.number > 1)
        containers.add(node.ended(key).container)
        node.apply(forget=[key])

    assert len(containers) == 1
    assert "refused 5000" in node.log(keys[1])


def test_an_attempt_that_was_given_up_does_not_take_the_cgroup_from_the_next(start, cuda, in_image):
    node = start(defaults=in_image())
    given_up, later = AttemptKey("again", 1), AttemptKey("again", 2)
    saved = cuda.folder / "saved"
    saving = f"trap '' TERM; echo ready; until [ -e {saved} ]; do sleep 0.05; done"
    launch(node, ["sh", "-c", saving], key=given_up, stop_grace=600)
    node.printed(given_up, "ready")
    node.apply(stop=[given_up])
    node.close_agent()
    node.start_agent()

    launch(node, cuda.command("try=9000", "try=5000"), mib=8192, key=later)

    node.wait(later, lambda status: status.reason == "waiting for its earlier attempt to end")
    saved.touch()
    assert node.ended(later).gpu_limit == "driver"
    assert node.log(later).splitlines() == ["refused 9000", "got 5000"]
    assert cgroups_of(node) == []


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_a_later_agent_leaves_the_cgroup_to_the_latest_attempt(order):
    jobs = {each: SimpleNamespace(launch=SimpleNamespace(key=AttemptKey("again", each))) for each in order}
    turns = Turns()
    for job in jobs.values():
        turns.resume(job)

    assert not turns.has(jobs[1])
    turns.end(jobs[1])
    assert turns.has(jobs[2])


def test_where_the_kernel_keeps_limits_a_containers_own_cgroup_gets_one(start, cuda, in_image, monkeypatch):
    monkeypatch.setattr(driver_cgroups, "controller", lambda: driver_cgroups.DMEM)
    node = start(defaults=in_image())

    container = node.running(launch(node, "sleep 600")).container

    def limit_of_container():
        return [limit for cgroup, card, limit in cuda.limits() if container in cgroup.name and card == 0]

    assert until(limit_of_container, "the limit") == [4096 * MIB]


def test_the_nodes_teardown_leaves_no_cgroup(node, cuda):
    node.running(launch(node, "sleep 600"))
    node.close_agent()
    assert len(cgroups_of(node)) == 1

    assert teardown(node.state) == []

    assert cgroups_of(node) == []
    node.start_agent()


@pytest.mark.parametrize("memory_limits", [None, "unsupported", "forbidden"])
def test_the_library_takes_over_where_the_driver_has_no_limit(node, cuda):
    key = launch(node, cuda.command("try=5000"))

    assert node.ended(key).gpu_limit == "preload"
    assert node.log(key) == "refused 5000\n"
    assert cgroups_of(node) == []


@pytest.mark.parametrize(
    ("memory_limits", "obstacle"), [("work", None), (None, "the NVIDIA driver is older than release 615")]
)
def test_an_old_driver_is_an_obstacle(cuda, obstacle):
    assert driver.obstacle() == obstacle


class TestController:
    @pytest.fixture(autouse=True)
    def mount(self, monkeypatch, tmp_path):
        monkeypatch.setattr(driver_cgroups, "MOUNT", tmp_path)
        monkeypatch.setattr(os, "geteuid", lambda: 0)

    @pytest.mark.parametrize(("listed", "enabled"), [("cpu misc", "+misc"), ("cpu misc dmem", "+dmem")])
    def test_the_one_that_the_driver_uses_is_enabled(self, tmp_path, listed, enabled):
        (tmp_path / "cgroup.controllers").write_text(f"{listed}\n")

        driver_cgroups.enable_controller()

        assert (tmp_path / "cgroup.subtree_control").read_text() == enabled

    @pytest.mark.parametrize(
        ("files", "why"),
        [
            ({}, "does not use cgroup v2"),
            ({"cgroup.controllers": "cpu memory"}, "neither the dmem nor the misc"),
            ({"cgroup.controllers": "misc", "cgroup.type": "domain"}, "runs in a container"),
        ],
    )
    def test_a_hierarchy_in_which_a_limit_would_not_hold_is_refused(self, tmp_path, files, why):
        for name, text in files.items():
            (tmp_path / name).write_text(text)

        with pytest.raises(NoDriverLimit, match=why):
            driver_cgroups.controller()


def test_a_leases_workers_enter_its_cgroup_which_is_removed_under_those_that_live_on(node, cuda, exits):
    workers = exits.enter_context(Workers())
    lease = lease_on(node)
    program = f"import os, time; os.system('{cuda.program} try=5000 info'); time.sleep(600)"
    worker = workers.start(lease, [sys.executable, "-c", program])
    older = workers.start(lease, ["sleep", "600"], "first release")

    assert worker.stdout.readline() == "refused 5000\n"
    assert worker.stdout.readline().endswith("total 4096\n")
    (cgroup,) = cgroups_of(node)
    until(lambda: str(older.pid) in (cgroup / "cgroup.procs").read_text().split())

    assert node.stop(lease.key).gpu_limit == "driver"
    assert cgroups_of(node) == []
    assert worker.poll() is older.poll() is None
