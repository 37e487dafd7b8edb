"""The cluster under test, and the harm that is done to it."""

import shutil
import threading
import time
from contextlib import suppress

import psutil

import rayfleet
from rigs.waiting import until

TITLES = {
    "scheduler": "ray::SchedulerActor",
    "agent": "ray::AgentActor",
    "supervisor": "supervisor",
    "node": "ray::AgentActor",
}
_VICTIMS = ["scheduler", "agent", "supervisor", "node", "scheduler", "agent", "scheduler", "agent"]
_VICTIMS_WITH_BUCKET = ["bucket", "supervisor", "head", "node", *_VICTIMS]
_CUT_SECONDS = (5, 45)  # on both sides of the 30 s for which a save waits


class Arena:
    def __init__(self, cluster, bucket):
        self.cluster = cluster
        self.bucket = bucket
        self.fleet = rayfleet.connect(cluster.file)  # replaced with the head
        self.victims = _VICTIMS_WITH_BUCKET if bucket else _VICTIMS
        self.submitting = threading.Lock()
        self.heads_lost_at = []
        self.book = cluster.home / "book"
        self.book.mkdir()

    def harm(self, victim, chance):
        if victim == "bucket":
            with self.bucket.cut_off():
                time.sleep(chance.uniform(*_CUT_SECONDS))
        elif victim == "head":
            self._replace_head()
        else:
            until(lambda: self._kill(victim, chance), f"a {victim} to kill", timeout=120, every=0.5)

    def _kill(self, victim, chance):
        """Say whether there was one to kill."""
        nodes = [self.cluster.head] if victim == "scheduler" else self.cluster.workers()
        found = [(node, process) for node in nodes for process in node.processes(TITLES[victim])]
        if not found:
            return False
        node, process = chance.choice(found)
        with suppress(psutil.NoSuchProcess):
            (node if victim == "node" else process).kill()
            return True
        return False

    def _replace_head(self):
        """Destroy it with its disk. A submission may be lost in its first second, so none is that new."""
        with self.submitting:
            until(self._is_copied, "the copy", timeout=120, every=0.5)
            head = self.cluster.head
            head.kill()
            self.heads_lost_at.append(time.time())
            for folder in (head.state.parent, head.logs.parents[2]):
                shutil.rmtree(folder)
            self.cluster.rayfleet("up", self.cluster.file)
            self.fleet = rayfleet.connect(self.cluster.file)
            self.fleet.submit("true").wait(300)  # it starts once the workers are taken over

    def _is_copied(self):
        """The deletion of a secret is acknowledged only once the copy has it, and so all before it."""
        with suppress(rayfleet.Unavailable, rayfleet.NotFound):
            self.fleet.set_secret("BARRIER", "not a secret")
            self.fleet.delete_secret("BARRIER")
            return True
        return False
