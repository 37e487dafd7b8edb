"""One real cluster for every test that can share it. tests/conftest.py loads this as a plugin.

A test asks for `shared_cluster`, or for `shared_fleet`, the SDK connected to it. It begins with no worker,
no live action and no service. The history of the tests before it is still there, so it must look only at
what it made itself.

These tests run after all others, in any order, and the cluster is taken down before another one starts. A
test that takes it down itself is marked `cluster(last=True)`, which saves bringing up a second.
"""

import contextlib
import os
import shutil

import pytest

import rayfleet
from rigs.cluster import example, local_cluster
from rigs.waiting import until

IDLE_TIMEOUT = 2  # seconds
_WITHOUT_PRIVILEGE = [
    "setpriv",
    "--securebits=+noroot,+noroot_locked",
    "--bounding-set=-all",
    "--inh-caps=-all",
]
_LIVE = ["pending", "starting", "running"]


def _config():
    """The example file, with short waits and one more type."""
    config = example("shared", fleet={"linger": "1s"}, idle_timeout_minutes=IDLE_TIMEOUT / 60)
    pair = {"cpus": 4, "memory": "16GiB", "simulated_gpus": ["16GiB", "16GiB"]}
    config["available_node_types"]["pair"] = {"node_config": pair, "resources": {}, "max_workers": 1}
    config["provider"]["fleet"]["prices"]["pair"] = 1.2
    return config


class _Keeper:
    """Brings the cluster up when a test first asks for it."""

    def __init__(self):
        self.cluster = None
        self._cleanup = contextlib.ExitStack()

    def lend(self):
        if self.cluster is None:
            self.cluster = self._cleanup.enter_context(local_cluster(_config(), up=False))
            if os.getuid() == 0 and shutil.which("setpriv"):
                self.cluster.prefix = _WITHOUT_PRIVILEGE  # as users run it
            self.cluster.up()
        return self.cluster

    def close(self):
        self.cluster = None
        self._cleanup.close()


_keeper = _Keeper()


def no_workers(cluster):
    until(lambda: not cluster.workers(), "the return to no workers", timeout=120, every=0.1)


def _clear(cluster):
    """End what a test left running, and check that every worker then goes by itself."""
    with rayfleet.connect(cluster.file) as fleet:
        for service in fleet.services.list():
            service.delete()
        for action in fleet.actions(_LIVE):
            action.stop()
        no_workers(cluster)

        def is_empty():
            return all(node["head"] for node in fleet.nodes()) and not fleet.actions(_LIVE)

        until(is_empty, "the scheduler to learn that the workers are gone", timeout=120, every=0.1)


@pytest.fixture
def shared_cluster():
    yield _keeper.lend()
    if _keeper.cluster is None:  # the test failed
        return
    if _keeper.cluster.nodes():
        _clear(_keeper.cluster)
    else:
        _keeper.close()


@pytest.fixture
def shared_fleet(shared_cluster):
    with rayfleet.connect(shared_cluster.file) as fleet:
        yield fleet


def _shares(item):
    return item is not None and "shared_cluster" in item.fixturenames


def _turn(item):
    last = any(mark.kwargs.get("last") for mark in item.iter_markers("cluster"))
    return (_shares(item), last)


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(items):
    for item in filter(_shares, items):
        item.add_marker(pytest.mark.cluster)
    items.sort(key=_turn)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """After a failure, show the cluster's logs, and give the next test a new cluster."""
    report = yield
    if report.failed and _keeper.cluster is not None:
        report.sections.append(("Logs of the shared cluster", _keeper.cluster.log_tails()))
        _keeper.close()
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    yield
    if not _shares(nextitem):
        _keeper.close()


def pytest_sessionfinish():
    _keeper.close()  # after Ctrl-C
