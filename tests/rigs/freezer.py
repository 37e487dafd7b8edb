"""Processes that really cannot die: under cgroup v1's freezer, even KILL waits for the thaw."""

import os
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from rigs.waiting import until

_FREEZER = Path("/sys/fs/cgroup/freezer")


@contextmanager
def frozen(pid):
    if not os.access(_FREEZER, os.W_OK):
        pytest.skip("only root can freeze a process beyond KILL, and only under cgroup v1")
    group = _FREEZER / f"rayfleet-test-{uuid.uuid4().hex[:12]}"
    group.mkdir()
    state = group / "freezer.state"
    try:
        (group / "cgroup.procs").write_text(str(pid))
        state.write_text("FROZEN")
        until(lambda: state.read_text() == "FROZEN\n", "the freeze")
        yield
    finally:
        state.write_text("THAWED")
        until(lambda: _remove(group), "the removal of the cgroup")


def _remove(group):
    with suppress(OSError):
        for pid in (group / "cgroup.procs").read_text().split():
            (_FREEZER / "cgroup.procs").write_text(pid)
        group.rmdir()
    return not group.exists()
