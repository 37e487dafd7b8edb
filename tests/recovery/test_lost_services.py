"""What the loss of the head must not do to services."""

import shutil
from dataclasses import replace

import pytest

import rayfleet
from rayfleet.errors import Unavailable
from rayfleet.specs.service import ServiceSpec
from rayfleet_actors.gateway.server import Gateway
from rayfleet_actors.head.recovery import keeper
from rayfleet_actors.protocol.messages import Submitter
from rigs.fleet import InProcessFleet
from rigs.waiting import until

pytestmark = pytest.mark.slow
SERVICE = {"name": "model", "command": "sleep 600", "cpus": 0.1}


@pytest.fixture
def rig(tmp_path, s3_bucket, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(keeper, "PACE", replace(keeper.PACE, shipment=0.1))
    settings = {"storage": s3_bucket.setting, "memory_threshold": 1, "disk_threshold": 1}
    gateway = Gateway(0, tmp_path, sample_seconds=0.05)
    with (
        InProcessFleet(tmp_path / "fleet", fleet=settings, gateway=gateway) as rig,
        rayfleet.connect(rig.url, token=rig.token, timeout=60) as rig.fleet,
    ):
        rig.call(rig.runtime.copied)
        yield rig


def test_a_replica_that_its_service_never_heard_of_is_stopped_after_the_takeover(rig, s3_bucket):
    rig.fleet.submit("sleep 600", cpus=0.1).wait(60, until="running")  # so that the copy has the node
    rig.call(rig.runtime.copied)
    with s3_bucket.cut_off():
        rig.fleet.services.deploy(SERVICE)
        (replica,) = until(lambda: rig.fleet.actions()[1:], "a replica")
        replica.wait(60, until="running")
        until(lambda: rig.call(lambda: rig.assembly._keeper._copier.problem), "the copy to fail")
        rig.stop_scheduler()
    shutil.rmtree(rig.state)
    rig.state.mkdir()

    rig.start_scheduler()

    until(lambda: not rig.call(lambda: rig.scheduler.is_taking_over), "the takeover")
    until(lambda: rig.call(rig.scheduler.action, replica.id)["state"] == "stopped", "its end", timeout=30)


def test_a_new_token_for_a_service_is_acknowledged_only_once_the_old_one_cannot_return(rig):
    spec = ServiceSpec.parse(SERVICE | {"autoscaling": {"initial_scale": 0}})

    def deploy(new_token):
        rig.call(rig.assembly.services.deploy, spec, None, Submitter(), False, new_token)

    async def behind():
        raise Unavailable("The copy is behind.")

    rig.runtime.copied = behind
    deploy(new_token=False)
    with pytest.raises(Unavailable, match="not yet safe"):
        deploy(new_token=True)
