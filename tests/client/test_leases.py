import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

import rayfleet
from rayfleet.client.lease_variables import beside
from rayfleet_actors.agent.tracker.cards import count_real_cards
from rayfleet_actors.head.api import leases
from rayfleet_actors.head.scheduler import core
from rigs.waiting import until

OWNER = """
import os, sys, rayfleet
lease = rayfleet.connect().reserve(gpu_memory="4GiB")
child = os.fork()
if child:
    print(lease.id, flush=True)
sys.stdin.read()
os._exit(0)
"""


def reserved_mib(fleet):
    return fleet.nodes()[0]["gpus"][0]["reserved_mib"]


def test_a_lease_holds_its_slice_until_its_block_ends(fleet):
    with fleet.reserve(gpu_memory="4GiB", timeout=60) as lease:
        assert reserved_mib(fleet) == 4096
        assert lease.gpus[0]["uuid"] == fleet.nodes()[0]["gpus"][0]["uuid"]
    assert reserved_mib(fleet) == 0


def test_a_leases_card_is_named_by_uuid_unless_it_asks_for_an_index(fleet, monkeypatch):
    monkeypatch.setitem(
        sys.modules, "rayfleet.client._ray", SimpleNamespace(bundle_of=str, inherited_variables=dict)
    )

    def variables(**fields):
        with fleet.reserve(gpu_memory="4GiB", timeout=60, **fields) as lease:
            return lease.options["runtime_env"]["env_vars"]

    uuid = variables()["CUDA_VISIBLE_DEVICES"]
    assert uuid == fleet.nodes()[0]["gpus"][0]["uuid"]
    index = str(count_real_cards())
    expected = {"CUDA_VISIBLE_DEVICES": index, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "RAYFLEET_GPU_UUIDS": uuid}
    assert variables(gpu_ids="index").items() >= expected.items()


def test_a_lease_that_is_not_granted_in_time_leaves_the_queue(fleet):
    with fleet.reserve(gpu_memory="10GiB", timeout=60):
        with pytest.raises(rayfleet.WaitTimeout, match="No slice came free"):
            fleet.reserve(gpu_memory="10GiB", timeout=0.1)
        assert fleet.counts()["pending"] == 0


def test_a_lease_outlasts_a_frozen_owner_but_not_a_dead_one_whose_child_lives(rig, fleet, monkeypatch):
    monkeypatch.setattr(leases, "_RENEW_EVERY", 0.1)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OWNER], env=os.environ | rig.environment, **pipes) as owner:
        try:
            lease = fleet.action(owner.stdout.readline().decode().strip())
            rig.restart_scheduler()
            renewals, renew = [], rig.scheduler.renew
            monkeypatch.setattr(rig.scheduler, "renew", lambda id: (renew(id), renewals.append(id)))
            until(lambda: renewals, "the owner to hold its lease again")

            owner.send_signal(signal.SIGSTOP)
            seen = len(renewals)
            until(lambda: len(renewals) > seen + 1, "renewals while the owner cannot run")
            assert lease.state == "running"
            monkeypatch.setattr(core, "LEASE_SECONDS", 2)
            seen = len(renewals)
            until(lambda: len(renewals) > seen + 1, "a renewal for the shorter time")
        finally:
            owner.kill()

        assert lease.wait(60).reason == "its owner is gone"
    assert reserved_mib(fleet) == 0


def test_the_error_that_leaves_a_failed_leases_block_says_why_it_failed(rig, fleet):
    with pytest.raises(RuntimeError) as raised, fleet.reserve(gpu_memory="4GiB", timeout=60) as lease:
        attempt = rig.agents["head-0"].real._attempts[lease.id, 1]
        rig.call(attempt.end, "overrun", "it used too much")
        fleet.action(lease).wait(60)
        raise RuntimeError("the actor died")

    assert raised.value.__notes__ == [f"Lease {lease.id} failed: it used too much"]


SOFT = {"PYTHONPATH": "/hook:/nodes", "XLA_CLIENT_MEM_FRACTION": "0.2", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
HARD = {"LD_PRELOAD": "/node/librayfleet-new.so"}


@pytest.mark.parametrize(
    ("limits", "inherited", "expected"),
    [
        (SOFT, {"OTHER": "1"}, SOFT),
        (SOFT, {"PYTHONPATH": "src"}, SOFT | {"PYTHONPATH": "/hook:src"}),
        (
            SOFT,
            {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.1", "TF_FORCE_GPU_ALLOW_GROWTH": "false"},
            {"PYTHONPATH": "/hook:/nodes"},
        ),
        (SOFT, {"RAYFLEET_LEASE_FILE": "outer", "XLA_CLIENT_MEM_FRACTION": "0.9"}, SOFT),
        (HARD, {"LD_PRELOAD": "jemalloc.so"}, {"LD_PRELOAD": "jemalloc.so:/node/librayfleet-new.so"}),
        (SOFT, {"LD_PRELOAD": "/outer/librayfleet-old.so"}, SOFT | {"LD_PRELOAD": ""}),
    ],
)
def test_a_leases_variables_keep_the_jobs_own_and_replace_an_outer_leases(limits, inherited, expected):
    assert beside(limits, inherited) == expected
