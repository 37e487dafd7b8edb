"""A cluster of three machines over SSH, each in namespaces of its own, and the ways to silence its parts."""

from contextlib import contextmanager, suppress

import psutil

from rigs import hosts
from rigs.chaos.arena import TITLES, Arena
from rigs.cluster import Cluster, example, temporary_home
from rigs.waiting import until

_NODE = {"cpus": 8, "memory": "16GiB", "simulated_gpus": ["16GiB"]}
# Ray then gives a silent node up after about 16 s instead of a minute, so a short silence meets that too.
_QUICK_HEALTH_CHECKS = {
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_health_check_failure_threshold": "4",
}


class Lab(Arena):
    def __init__(self, cluster, network, lost_node_timeout):
        super().__init__(cluster, bucket=None)
        self.head, *self.workers = network.hosts
        self.lost_node_timeout = lost_node_timeout

    def worker_called(self, name):
        return next(host for host in self.workers if host.name == name)

    @contextmanager
    def silenced(self, part, worker):
        """Cut a worker off, or freeze a part, and give the frozen processes."""
        if part == "network":
            with worker.cut_off_from(self.head):
                yield []
            return
        host = self.head if part == "scheduler" else worker
        title = "" if part == "node" else TITLES[part]
        until(lambda: host.find(title), f"a {part} to freeze")
        frozen = []
        try:
            while running := [each for each in host.find(title) if each not in frozen]:  # one may fork
                _signal_all(running, psutil.Process.suspend)
                frozen += running
            yield frozen
        finally:
            _signal_all(frozen, psutil.Process.resume)

    def print_logs(self):
        for host in (self.head, *self.workers):
            logs = [*host.folder.glob("ray/session_latest/logs/monitor.*")]
            logs += host.home.glob(".rayfleet/nodes/*/scheduler.log")
            for log in logs:
                print(f"==> {log} <==\n{log.read_text(errors='replace')[-6000:]}")


def _signal_all(processes, send):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            send(process)


@contextmanager
def open_lab(lost_node_timeout):
    """All that runs in it ends with its namespaces."""
    with hosts.network() as network, temporary_home() as home:
        head, *workers = (network.add_host(_QUICK_HEALTH_CHECKS).address for _ in range(3))
        for host in network.hosts:  # or an attempt would wait for the folder of its stale self
            host.run("mount -t tmpfs none /var/tmp")
        types = {
            "head": {"node_config": {"hosts": [head]}},
            "gpu": {"node_config": {"hosts": workers, **_NODE}},
        }
        fleet = {"linger": "5s", "lost_node_timeout": lost_node_timeout}
        config = example("chaos", types=types, fleet=fleet, auth=network.auth, idle_timeout_minutes=0.1)
        config["provider"]["cloud"] = "ssh"
        config["worker_start_ray_commands"] = [
            f'echo "set-up $(uname -n) ${{RAYFLEET_STATE_DIR##*/}}" >>{home}/book/beats',
            "ray stop",
            "ray start --address=$RAY_HEAD_IP:6379",
        ]
        cluster = Cluster(config, home)
        cluster.up()
        yield Lab(cluster, network, lost_node_timeout)
