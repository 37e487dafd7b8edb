"""Functions for the tests of executors. They are closures, so that workers need not import this module."""

import os
import time

from rigs.waiting import until


class Gate:
    """Holds calls until the test opens it, and counts those that have reached it."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self._arrivals = arrivals = folder / "arrivals"
        self._opened = opened = folder / "opened"
        arrivals.touch()

        def pass_through(value=None):
            with open(arrivals, "a") as file:
                file.write(f"{os.getpid()}\n")
            while not opened.exists():
                time.sleep(0.01)
            return value

        self.pass_through = pass_through

    @property
    def pids(self):
        return list(map(int, self._arrivals.read_text().split()))

    def reached_by(self, count):
        until(lambda: len(self.pids) >= count, f"{count} calls to begin", every=0.01)

    def open(self):
        self._opened.touch()


def output_of(process):
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    return out
