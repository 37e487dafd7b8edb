"""In-process fleets with the SDK connected, for the tests of the API and the SDK."""

from contextlib import contextmanager

import httpx

import rayfleet
from rigs.catalog import worker_type
from rigs.fleet import InProcessFleet


@contextmanager
def _connected(rig):
    headers = {"authorization": f"Bearer {rig.token}"}
    with (
        rig,
        rayfleet.connect(rig.url, token=rig.token, timeout=60) as rig.fleet,
        httpx.Client(
            base_url=rig.url, headers=headers, timeout=60, trust_env=False, verify=False
        ) as rig.http,
    ):
        yield rig


def one_node_fleet(folder, **settings):
    """A head with one 16 GiB card, which runs everything."""
    head = worker_type("head", [16], max_workers=0, cpus=16, head=True)
    # This machine's own load must not keep actions waiting.
    settings = {"memory_threshold": 1, "disk_threshold": 1, **settings}
    return _connected(InProcessFleet(folder, [head], settings, max_workers=0))


def fleet_without_capacity(folder, **settings):
    """Accepts actions and never runs one."""
    rig = InProcessFleet(folder, fleet=settings)
    rig.shortages.update(small="sold out", big="sold out")
    return _connected(rig)


def once_there(file, then="true"):
    """A command that goes on when the test makes the file."""
    return f"while [ ! -e {file} ]; do sleep 0.02; done; {then}"


@contextmanager
def storage_of(request):
    """Give a fixture its bucket, if its parameter is `bucket`, and the fleet's settings for that."""
    if getattr(request, "param", "disk") == "disk":
        yield None, {}
    else:
        with request.getfixturevalue("s3_server").bucket() as bucket:
            yield bucket, {"storage": bucket.setting}
