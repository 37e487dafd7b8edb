"""What users and agents have been told, noted apart from the store."""

from collections import Counter

KILLER = "killer"  # the id of the action that kills its node or its supervisor


def order_of(snapshot):
    return snapshot.attempt, snapshot.sequence


class Record:
    def __init__(self):
        self.accepted = []  # and not since removed
        self.counts = Counter()
        self.snapshots = {}  # by action: the latest that was acknowledged
        self.asked_to_remove = set()
        self.removed = set()
        self.only_witnesses = {}  # by attempt: its machine, if the restored head did not know of it
        self.troubled = set()  # the machines that the scheduler has had cause to take for dead
        self.deleted = set()  # the machines that a person has deleted
        self.forced = set()  # those of them that were deleted by force
        self.failures = Counter()  # by action: its attempts that failed by themselves
        self.bereaved = set()  # the attempts that failed because a peer was lost
        self.kills = []  # when the killer struck

    def accept(self, id):
        if id not in self.accepted:
            self.accepted.append(id)
            self.counts["actions"] += 1

    def acknowledge(self, action, snapshot):
        earlier = self.snapshots.get(action)
        if action not in self.removed and (earlier is None or order_of(snapshot) > order_of(earlier)):
            self.snapshots[action] = snapshot

    def forget(self, action):
        self.snapshots.pop(action, None)
        if action in self.accepted:
            self.accepted.remove(action)
