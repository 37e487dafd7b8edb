from dataclasses import dataclass

import pytest

import rayfleet
from rigs import images
from rigs.fleet import InProcessFleet
from rigs.openssh import OpenSsh

STRANGER = "4321"  # a user whom the image does not know


@dataclass
class Entered:
    """A running action, and clients that share one connection to it."""

    action: rayfleet.Action
    client: OpenSsh
    in_container: bool

    @property
    def host(self):
        return f"{self.action.id}.rayfleet"

    def ssh(self, command, **options):
        return self.client("ssh", self.host, command, **options)

    def out(self, command):
        return self.ssh(command).stdout.strip()

    def sftp(self, *lines, **options):
        return self.client("sftp", "-b", "-", self.host, input="\n".join(lines), **options)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with InProcessFleet(tmp_path_factory.mktemp("fleet"), fleet={"linger": "10m"}) as rig:
        yield rig


@pytest.fixture(scope="module")
def fleet(rig):
    with rayfleet.connect(rig.url, token=rig.token) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def client(rig, tmp_path_factory):
    return OpenSsh(tmp_path_factory.mktemp("laptop"), rig.environment)


def _entered(rig, fleet, folder, **fields):
    (folder / "code").mkdir()
    (folder / "code/train.py").write_text("print('training')\n")
    action = fleet.submit(["sleep", "3600"], code=folder / "code", env={"FLAVOUR": "mint"}, **fields)
    action.wait(120, until="running")
    entered = Entered(action, OpenSsh(folder, rig.environment), "image" in fields)
    with entered.client.sharing_one_connection(entered.host):
        yield entered
    action.stop()


@pytest.fixture(scope="module")
def process(rig, fleet, tmp_path_factory):
    yield from _entered(rig, fleet, tmp_path_factory.mktemp("process"))


@pytest.fixture(scope="module")
def container(rig, fleet, tmp_path_factory):
    """Its image has busybox and rsync, and no scp, sftp-server or Python."""
    with images.image(programs=["rsync"], files={"/etc/motd": "of the image"}) as image:
        yield from _entered(rig, fleet, tmp_path_factory.mktemp("container"), image=image, user=STRANGER)


@pytest.fixture(params=["process", "container"])
def either(request):
    return request.getfixturevalue(request.param)
