import sys

import pytest
from click.testing import CliRunner

import rayfleet
from rayfleet.cli.root import root
from rayfleet_actors.gateway.server import Gateway
from rayfleet_actors.head.services import driver, rollout
from rigs import small_server
from rigs.catalog import HEAD, worker_type
from rigs.fleet import InProcessFleet

ONE_CARD = (HEAD, worker_type("small", [16], max_workers=1))


@pytest.fixture
def settings():
    return {}


@pytest.fixture
def rig(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(driver, "_TICK_SECONDS", 0.05)
    monkeypatch.setattr(rollout, "PROVING_SECONDS", 0.1)
    gateway = Gateway(0, tmp_path, sample_seconds=0.05)
    with InProcessFleet(tmp_path, types=ONE_CARD, fleet=settings, gateway=gateway) as rig:
        yield rig


@pytest.fixture
def fleet(rig):
    with rayfleet.connect(rig.url, token=rig.token) as fleet:
        yield fleet


@pytest.fixture
def cli(rig):
    def run(*arguments, exits=0, **options):
        result = CliRunner().invoke(root, ["service", *map(str, arguments)], env=rig.environment, **options)
        assert result.exit_code == exits, result.output or result.exception
        return result

    return run


@pytest.fixture
def model():
    """A service file's fields, for a real HTTP server on a slice."""

    def fields(name="model", env=None, auth="none", **autoscaling):
        return {
            "name": name,
            "command": [sys.executable, "-S", small_server.__file__],
            "gpu_memory": "2GiB",
            "env": env or {},
            "readiness": "/health",
            "auth": auth,
            "autoscaling": autoscaling,
        }

    return fields
