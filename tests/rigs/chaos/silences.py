"""Cuts and freezes, one at a time, around a long action that notes a beat twice a second.

Each set-up of a worker is noted in the same file, so the order of its lines is the order of events.
"""

import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import psutil

import rayfleet
from rigs.waiting import until

_BEATING = 'while :; do echo "beat $(uname -n) $RAYFLEET_ATTEMPT" >>"$BOOK/beats"; sleep 0.5; done'
_SHORT_SHARE = 0.4  # of lost_node_timeout, which leaves time to start Ray on the node again
_RECOVERY_SECONDS = 180  # beyond twice lost_node_timeout


@dataclass(frozen=True)
class Silence:
    part: str
    is_left: bool  # until the fleet has dealt with it; otherwise it ends by itself

    @property
    def loses_the_machine(self):
        return self.is_left and self.part in ("network", "node")


SILENCES = {
    "short-cut": Silence("network", is_left=False),
    "long-cut": Silence("network", is_left=True),
    **{
        f"{part}-{ending}": Silence(part, is_left=ending == "left")
        for part in ("agent", "supervisor", "scheduler", "node")
        for ending in ("thawed", "left")
    },
}


class Silences:
    def __init__(self, lab, short_actions):
        self.lab = lab
        self.short_actions = short_actions
        self.file = lab.book / "beats"
        self.file.touch()
        self.patience = 2 * lab.lost_node_timeout + _RECOVERY_SECONDS
        self.faults = Counter()
        self.action = lab.fleet.submit(_BEATING, gpu_memory="1GiB", env={"BOOK": str(lab.book)})
        until(lambda: self._notes("beat"), "the first beat", timeout=300, every=0.5)

    def _mark(self):
        return len(self.file.read_text().splitlines())

    def _notes(self, kind, since=0):
        """List each note's machine, with its attempt or its node's id."""
        lines = [line.split() for line in self.file.read_text().splitlines()[since:]]
        return [tuple(words[1:]) for words in lines if words[0] == kind and len(words) == 3]

    def _beating(self):
        """Give the machine and the attempt of all that beat in the next two seconds."""
        since = self._mark()
        time.sleep(2)
        return set(self._notes("beat", since))

    def _await(self, condition, fault):
        try:
            return until(condition, timeout=self.patience, every=0.5)
        except AssertionError:
            self.faults[fault] += 1
            return None

    def inflict(self, silence):
        """Give the faults that this silence brought out."""
        self.faults = Counter()
        since = self._mark()
        before = self._notes("beat")[-1]
        if silence.loses_the_machine:
            self._lose_the_machine(silence, before)
        else:
            self._pause(silence, before)
            if self._beating() | set(self._notes("beat", since)) != {before}:
                self.faults["attempts given up for a passing fault"] += 1
        if len(self._beating()) != 1:
            self.faults["not exactly one attempt running"] += 1
        return dict(self.faults)

    def _pause(self, silence, before):
        machine, _ = before
        timeout = self.lab.lost_node_timeout
        with self.lab.silenced(silence.part, self.lab.worker_called(machine)) as frozen:
            if not silence.is_left:
                # The nodes are not at fault for a frozen scheduler, so even a long pause must cost nothing.
                time.sleep(timeout + 10 if silence.part == "scheduler" else timeout * _SHORT_SHARE)
            else:
                if silence.part == "scheduler":  # nothing watches it, so it is a person's to replace
                    self.lab.cluster.rayfleet("up", "--yes", "--no-restart")
                self._await(lambda: not any(map(_is_frozen, frozen)), "parts frozen for good")
        self._check_that_work_starts(machine, gpu_memory="1GiB", node=self._node_on(machine))

    def _lose_the_machine(self, silence, before):
        machine, _ = before
        old_node = self._node_on(machine)
        with self.lab.silenced(silence.part, self.lab.worker_called(machine)) as frozen:
            if frozen:
                self.short_actions.excuse_frozen()
            self._await(lambda: self._beating() - {before}, "actions that did not move")
            self._await(lambda: not self._is_listed(old_node), "lost nodes that stay listed")
            since = self._mark()
        self._await(lambda: before not in self._beating(), "stale attempts that run on")
        self._check_that_work_starts(machine, gpu_memory="16GiB")  # too much to fit beside the long action
        self._check_set_ups(since, before, old_node)

    def _check_set_ups(self, since, stale, old_node):
        machine, attempt = stale
        lines = self.file.read_text().splitlines()[since:]
        set_ups = [number for number, line in enumerate(lines) if line.startswith(f"set-up {machine} ")]
        if set_ups and f"beat {machine} {attempt}" in lines[set_ups[0] :]:
            self.faults["machines set up beside a stale attempt"] += 1
        nodes = Counter(node for name, node in self._notes("set-up", since) if name == machine)
        if old_node in nodes or set(nodes.values()) != {1}:
            self.faults["machines not set up exactly once"] += 1

    def _node_on(self, machine):
        return [node for name, node in self._notes("set-up") if name == machine][-1]

    def _is_listed(self, node):
        return node in [each["id"] for each in self.lab.fleet.nodes()]

    def _check_that_work_starts(self, machine, **fields):
        since = self._mark()
        command = f'echo "probe $(uname -n) ran" >>{self.file}'
        probe = self._await(lambda: self._submit(command, id=f"probe-{since}", **fields), "submits refused")
        if probe:
            self._await(lambda: (machine, "ran") in self._notes("probe", since), "machines that take no work")

    def _submit(self, command, **fields):
        with suppress(rayfleet.Unavailable):
            return self.lab.fleet.submit(command, **fields)
        return None

    def finish(self):
        """Stop the long action. Give a line that says what was done, and the faults."""
        self.faults = Counter()
        self.action.stop()
        self._await(lambda: not self._leftovers(), "machines not released")
        for leftover in self._leftovers():
            print(f"left: {leftover}", file=sys.stderr)
        attempts = {attempt for _, attempt in self._notes("beat")}
        done = f"the long action had {len(attempts)} attempts, and {len(self._notes('set-up'))} set-ups ran"
        return done, {"machines not released": self.faults.total()}

    def _leftovers(self):
        workers = self.lab.workers
        claims = [claim for host in workers for claim in host.home.glob(".rayfleet/claims/*")]
        return claims + [command for host in workers for command in host.processes()]


def _is_frozen(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() == psutil.STATUS_STOPPED
    return False
