"""A local node's home, variables and commands."""

import os
import shlex
import site
import sys
from pathlib import Path

from rayfleet.storage.files import private_folder, replace_file
from rayfleet_provider.cloud import Config, Instance
from rayfleet_provider.clouds.local import ports
from rayfleet_provider.errors import Denied
from rayfleet_provider.node.commands import START_OPTIONS_VARIABLE, ray_script
from rayfleet_provider.node.shell import NodeShell, Ports
from rayfleet_provider.node.streaming import Command

LOOPBACK = "127.0.0.1"

# Workers are started by the head's autoscaler, and must not take these over from it.
_NOT_INHERITED = (
    "RAY_OVERRIDE_RESOURCES",
    "RAY_OVERRIDE_LABELS",
    "RAY_CLOUD_INSTANCE_ID",
    "RAY_NODE_TYPE_NAME",
    "RAY_API_SERVER_ADDRESS",
    "RAY_AUTH_TOKEN",
    "RAY_AUTH_TOKEN_PATH",
    "RAYFLEET_API_PORT",
    "RAYFLEET_GATEWAY_PORT",
    "RAYFLEET_CLUSTER",
    "RAYFLEET_TOKEN",
)
# A node has a home of its own, so tools are told where the user's settings are.
_USER_SETTINGS = {
    "AWS_CONFIG_FILE": ".aws/config",
    "AWS_SHARED_CREDENTIALS_FILE": ".aws/credentials",
    "CLOUDSDK_CONFIG": ".config/gcloud",
    "DOCKER_CONFIG": ".docker",
    "KUBECONFIG": ".kube/config",
    "XDG_CACHE_HOME": ".cache",
    "XDG_CONFIG_HOME": ".config",
}
_FOR_A_SHARED_MACHINE = {
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",  # listing is free here
    "RAY_enable_worker_prestart": "0",  # else a Python starts for each CPU that a node claims to have
    "RAY_prestart_worker_first_driver": "0",
}


class LocalShell(NodeShell):
    def __init__(
        self,
        provider: Config,
        cluster_name: str,
        instance: Instance,
        *,
        folder: Path,
        temp: Path,
        real_cards: bool,
    ) -> None:
        super().__init__(provider, cluster_name, instance)
        self.home = folder / "home"
        self.state = folder / "state"
        self.temp = temp
        self._bin = folder / "bin"
        self._root = folder.parent.parent
        self._real_cards = real_cards

    @property
    def ports(self) -> Ports:
        given = ports.read(self._root)
        return Ports(given["ray"], given["dashboard"], given["api"], given["gateway"])

    @property
    def ssh(self) -> None:
        return None

    def _folders(self) -> str:
        return f"RAYFLEET_STATE_DIR={shlex.quote(str(self.state))}"

    def environment(self) -> dict[str, str]:
        """Make the variables of a command on this node.

        It first lays the node out afresh, as a reboot may have removed a folder, or an upgrade moved Python.
        """
        self._lay_out()
        given = ports.read(self._root)
        user_home = Path(os.environ.get("RAYFLEET_USER_HOME") or Path.home())
        return {
            **_user_settings(user_home),
            **_FOR_A_SHARED_MACHINE,
            **self._inherited(),
            "HOME": str(self.home),
            "PATH": os.pathsep.join([str(self._bin), os.path.dirname(sys.executable), *os.get_exec_path()]),
            "PYTHONUSERBASE": site.getuserbase(),
            "RAYFLEET_HOME": str(self._root.parent.parent),
            "RAYFLEET_USER_HOME": str(user_home),
            "RAYFLEET_WORKSPACE_HOME": str(self._root),  # so that an action has one path on all the nodes
            "RAY_TMPDIR": str(self.temp),
            "RAY_ADDRESS": f"{LOOPBACK}:{given['ray']}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's one-machine mode, in which it stays on loopback
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",
            "AUTOSCALER_METRIC_PORT": str(given["autoscaler_metrics"]),
            "DASHBOARD_METRIC_PORT": str(given["dashboard_metrics"]),
            START_OPTIONS_VARIABLE: shlex.join(self._start_options(given)),
        }

    def _inherited(self) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        if not self._real_cards:
            inherited.pop("CUDA_VISIBLE_DEVICES", None)  # Ray refuses more cards than it names
        if search_path := inherited.get("PYTHONPATH"):
            inherited["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, search_path.split(os.pathsep)))
        return inherited

    def _start_options(self, given: dict[str, int]) -> list[str]:
        any_port = ("object-manager", "node-manager", "min-worker", "max-worker", "dashboard-agent-listen")
        options = [f"--{name}-port=0" for name in any_port]
        options += [f"--node-ip-address={LOOPBACK}", f"--temp-dir={self.temp / 'ray'}"]
        if not self.is_head:
            return [*options, f"--address={LOOPBACK}:{given['ray']}"]
        dashboard = [f"--dashboard-host={LOOPBACK}", f"--dashboard-port={given['dashboard']}"]
        return [*options, f"--port={given['ray']}", *dashboard]

    def _lay_out(self) -> None:
        for folder in (self.home, self.state, self.temp):
            private_folder(folder)
        if self.temp.lstat().st_uid != os.getuid():
            raise Denied(f"{self.temp} now belongs to another user; take the cluster down and up again")
        python = shlex.quote(sys.executable)
        for name, script in (("ray", ray_script(python)), ("python", f'#!/bin/sh\nexec {python} "$@"\n')):
            file = self._bin / name
            if not (os.access(file, os.X_OK) and file.read_text() == script):
                replace_file(file, script.encode())
                file.chmod(0o700)

    def _command(self, script: str) -> Command:
        options = {"env": self.environment(), "cwd": self.home, "start_new_session": True}
        return Command(["bash", "-c", self.preamble() + script], self.instance.id, options)

    def start_keeper(self) -> int:
        """Start a process that does nothing, and stands for the machine being on."""
        return int(self.run("sleep 2147483647 </dev/null >/dev/null 2>&1 & echo $!").split()[-1])


def _user_settings(user_home: Path) -> dict[str, str]:
    paths = {name: user_home / part for name, part in _USER_SETTINGS.items()}
    # Docker's folder may only come with a later `docker login`, and Docker does not mind that it is missing.
    return {name: str(path) for name, path in paths.items() if name == "DOCKER_CONFIG" or path.exists()}
