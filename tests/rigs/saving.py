"""What the tests of an agent's saving share."""

import sys

from rayfleet_actors.protocol.messages import AttemptKey
from rigs.waiting import until

OUT = 'cd "$RAYFLEET_OUTPUT_DIR"'
SAVE = f"{OUT}; echo result > out"
ASIDE = "rayfleet-interrupted/"


def job_of(node, key):
    return node.agent._attempts[key].job


def has_saved(node, key, files):
    def is_so():
        return key.action in node.head.snapshots and node.head.files_of(key.action) == files

    until(is_so, f"a snapshot with {list(files)}")


def noticed(node, key, text):
    def matching(status):
        return [each for each in status.notices if text in each]

    return matching(node.wait(key, matching, f"a notice with {text!r}"))[0]


def retry(node, key, command, **fields):
    node.apply(forget=[key])
    snapshot = node.head.snapshots[key.action]
    return node.launch(command, key=AttemptKey(key.action, key.number + 1), snapshot=snapshot, **fields)


def python(*lines):
    return [sys.executable, "-uc", "\n".join(["import os, time, rayfleet", *lines])]


def waiting(node, key):
    return node.wait(key, lambda status: status.unsaved_until, "the wait for room")


def restart(node):
    node.close_agent()
    node.start_agent()
