import pytest

from rayfleet.protocol.catalog import CardOffer
from rayfleet_provider.cloud import CLUSTER_TAG
from rayfleet_provider.setup import prepare
from rigs import hosts
from rigs.cluster import example
from rigs.memory_cloud import worker_tags

pytestmark = pytest.mark.slow


def test_machines_are_measured_and_one_that_goes_silent_is_neither_dropped_nor_blocks_down(capsys):
    with hosts.network(2) as network:
        for host, sizes in zip(network.hosts, ([24564, 24564], [15360]), strict=True):
            script = "".join(f"echo 'NVIDIA Card, Rev B, {size}';" for size in sizes)
            with (host.home / ".bashrc").open("a") as profile:
                profile.write('echo Welcome; PATH="$HOME:$PATH"\n')
            (host.home / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
            (host.home / "nvidia-smi").chmod(0o755)
        first, second = network.hosts
        config = example(types={"head": {"node_config": {}}, "gpu": {"node_config": {}}}, auth=network.auth)
        config["provider"] |= {"cloud": "ssh", "head_ip": first.address, "worker_ips": [second.address]}

        catalog = prepare.catalog_of(config)
        assert catalog["head"].cards == (CardOffer("NVIDIA Card, Rev B", 24564),) * 2
        assert catalog["gpu"].cpus >= 1 and catalog["gpu"].memory_mib > 0 and not catalog["gpu"].simulated

        cloud = prepare.cloud_of(prepare.outline(config))
        mixed = cloud.describe({"hosts": [first.address, second.address]})
        assert [card.memory_mib for card in mixed.cards] == [15360]

        [worker] = cloud.launch({}, {**worker_tags("gpu"), CLUSTER_TAG: "demo"}, 1, zone="default", key="a")
        second.refuse_logins()
        cloud._scan()
        assert cloud.instances() == [worker]

        cloud.terminate([worker.id])
        assert cloud.instances() == []
        assert f"{second.address} could not be reached, so it keeps its claim" in capsys.readouterr().err
