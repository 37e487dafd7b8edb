"""A machine over SSH that was given up while it was away, and comes back."""

import pytest
from ray.autoscaler.node_launch_exception import NodeLaunchException

from rayfleet.protocol.exchange import MachineOrders
from rayfleet_provider import FleetProvider
from rayfleet_provider.errors import InstanceNotFound
from rayfleet_provider.setup import prepare
from rigs import hosts
from rigs.cluster import example
from rigs.memory_cloud import worker_tags

pytestmark = pytest.mark.slow

# Stands for the installed rayfleet, whose `on_node end` ends the node's processes.
END_THE_JOB = '#!/bin/sh\n[ ! -e "$HOME/unkillable" ] && kill "$(cat "$HOME/job")"\n'


class Lab:
    def __init__(self, network, state):
        self.host = network.hosts[0]
        self.state = state
        types = {"head": {"node_config": {}}, "gpu": {"node_config": {}}}
        config = example(types=types, auth=network.auth)
        config["provider"] |= {"cloud": "ssh", "worker_ips": [self.host.address], "on_head": True}
        self._section = prepare.outline(config)["provider"]
        MachineOrders().write(state)
        self.start_provider()

    def start_provider(self):
        self.provider = FleetProvider(self._section, "demo", clock=lambda: 1000)

    def launch(self):
        self.provider.create_node({}, worker_tags("gpu"), 1)
        (id,) = self.listing()
        return id

    def start_a_job(self):
        programs = self.host.home / ".rayfleet-env/bin"
        programs.mkdir(parents=True)
        for name in ("ray", "python"):
            (programs / name).write_text(END_THE_JOB)
            (programs / name).chmod(0o755)
        self.host.run(f"sleep 600 >/dev/null 2>&1 & echo $! >{self.host.home}/job")

    def give_up(self, id):
        MachineOrders(terminate=[id]).write(self.state)
        self.listing()
        assert self.listing() == []
        MachineOrders().write(self.state)  # the scheduler forgets a machine that is gone

    def listing(self):
        listed = self.provider.non_terminated_nodes({})
        self.provider.upkeep.wait()
        return listed

    def scan(self):
        self.provider.cloud._scan()


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYFLEET_STATE_DIR", str(tmp_path))
    with hosts.network(1) as network:
        yield Lab(network, tmp_path)


@pytest.mark.parametrize("head_restarts", [False, True])
def test_it_is_released_before_ray_hears_of_it_and_then_taken_anew(lab, head_restarts):
    first = lab.launch()
    lab.start_a_job()
    lab.host.refuse_logins()
    lab.give_up(first)
    if head_restarts:
        lab.start_provider()
        lab.listing()

    lab.host.accept_logins()
    with pytest.raises(NodeLaunchException, match="released"):  # a launch can find it before a scan does
        lab.launch()
    lab.scan()

    assert lab.host.processes() == ["sleep 600"]
    assert lab.listing() == []
    assert lab.host.processes() == []
    assert lab.launch() != first


def test_one_whose_processes_will_not_end_is_neither_set_up_nor_reused_until_they_do(lab):
    first = lab.launch()
    setting_up = lab.provider.get_command_runner("", first, {"ssh_user": "root"}, "demo", None, True)
    lab.start_a_job()
    (lab.host.home / "unkillable").touch()

    lab.give_up(first)

    with pytest.raises(InstanceNotFound):
        setting_up.run("ray start")
    with pytest.raises(NodeLaunchException):
        lab.launch()
    (lab.host.home / "unkillable").unlink()
    lab.listing()
    assert lab.launch() != first
