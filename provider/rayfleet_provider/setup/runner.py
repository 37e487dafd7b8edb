"""Wraps a cloud's command runner, so that every command finds the node as rayfleet set it up."""

import contextlib
import shlex
from collections.abc import Callable
from typing import Any

from rayfleet.protocol.catalog import NODE_ID_LABEL, NODE_TYPE_LABEL
from rayfleet.specs.settings import FleetSettings
from rayfleet_provider import _ray, tags
from rayfleet_provider.cloud import Cloud, Instance
from rayfleet_provider.errors import CloudError
from rayfleet_provider.node.shell import NODES_FOLDER, ON_HEAD, NodeShell
from rayfleet_provider.setup import head, storage
from rayfleet_provider.setup.exits import exiting_on_error

WATCH_COMMAND = "python -m rayfleet_provider.on_node watch"  # completed here, for each machine
_LABELS_VARIABLE = "RAY_OVERRIDE_LABELS"
_READY_PROBE = "uptime"  # Ray's first command on any node
_SHUTDOWN = "; sudo shutdown -h now"  # what `ray exec --stop` ends with


def power_off_command(cloud: Cloud) -> list[str]:
    if not cloud.rented:
        return []
    given = cloud.provider.get("power_off_command")
    return ["sh", "-c", given] if given else list(cloud.power_off)


class FleetRunner:
    def __init__(self, inner: Any, cloud: Cloud, instance: Callable[[], Instance]) -> None:
        self._inner = inner
        self._cloud = cloud
        self._instance = instance

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def run(self, cmd: str | None = None, *arguments: Any, **options: Any) -> Any:
        if cmd == "ray stop" and _ray.teardown_under_way() and not self._cloud.provider.get(ON_HEAD):
            return b""  # the provider does it later: the scheduler must first stop the actions and be saved
        if not self._cloud.rented:
            options.pop("shutdown_after_run", None)
            cmd = cmd and cmd.removesuffix(_SHUTDOWN)
        if not cmd:
            return self._inner.run(cmd, *arguments, **options)
        shell = self._cloud.shell(self._instance())
        if cmd == f"docker stop {shell.container}" and shell.container and not self._cloud.rented:
            with contextlib.suppress(CloudError):
                shell.end()  # the last chance to end the actions' own containers
        cmd = self._adapted(cmd, shell, options.get("run_env", "auto"))
        variables = options.get("environment_variables")
        if variables is not None:
            options["environment_variables"] = _with_our_labels(variables, shell.instance)
        return self._inner.run(cmd, *arguments, **options)

    def _adapted(self, cmd: str, shell: NodeShell, run_env: str) -> str:
        if cmd == _READY_PROBE and self._cloud.provider.get(ON_HEAD) and not shell.is_head:
            return cmd + self._guard(shell)
        is_for_host = run_env == "host" or (run_env == "auto" and cmd.startswith(shell.engine))
        if shell.container and is_for_host:
            return cmd
        return shell.preamble() + self._completed(cmd, shell)

    def _completed(self, cmd: str, shell: NodeShell) -> str:
        if shell.is_head and not self._cloud.provider.get(ON_HEAD):
            with exiting_on_error():
                self._supply_head(cmd, shell)
        if cmd.endswith(WATCH_COMMAND):
            flag = _flag(shell)
            settings = FleetSettings.of({"provider": self._cloud.provider})
            after = settings.orphan_timeout
            # A variable, as the watchdog of an older worker would refuse a flag.
            cmd = f"export RAYFLEET_KEEP_UNSAVED={settings.retention.unsaved:.0f}; {cmd}"
            # A container cannot power its host off, so it asks the guard to.
            power_off = f"touch {flag}.off" if shell.container else shlex.join(power_off_command(self._cloud))
            head_address = f'"$RAY_HEAD_IP:{shell.ports.ray}"'
            cmd += f" --head {head_address} --after {after:g} -- {power_off} && touch {flag}.watched"
        return cmd

    def _supply_head(self, cmd: str, shell: NodeShell) -> None:
        """Send what a start command needs from the user's machine."""
        starts_scheduler = cmd.endswith(head.START_COMMAND)
        if starts_scheduler or "ray start" in cmd:  # the autoscaler needs the keys too
            storage.send_keys(self._cloud.provider, self._cloud.cluster_name, shell)
        if starts_scheduler and tags.RUNTIME_CONFIG not in shell.instance.tags:
            head.restore_store(self._cloud.cluster_name, self._cloud.provider, shell)

    def _guard(self, shell: NodeShell) -> str:
        """Make the plain sh that powers a worker off if its head is lost before rayfleet is installed."""
        power_off = power_off_command(self._cloud)
        if not power_off:
            return ""
        settings = FleetSettings.of({"provider": self._cloud.provider})
        rounds = int(settings.join_timeout + settings.orphan_timeout) // 5 + 1
        guard = (
            'rm -f "$0.off" "$0.watched"; n=0; '
            f'until [ -e "$0.off" ] || {{ [ $n -ge {rounds} ] && [ ! -e "$0.watched" ]; }}; '
            f"do sleep 5 || exit; n=$((n+1)); done; {shlex.join(power_off)}"
        )
        flag = _flag(shell)
        detached = f"setsid -f flock -n {flag}.lock sh -c {shlex.quote(guard)} {flag}"
        # The pause lets it leave the terminal's session before SSH hangs up.
        folder = f'(umask 077; mkdir -p "{NODES_FOLDER}")'
        return f" && {folder} && {detached} </dev/null >/dev/null 2>&1 && sleep 0.2"


def _with_our_labels(variables: dict[str, Any], instance: Instance) -> dict[str, Any]:
    ours = {NODE_ID_LABEL: instance.id, NODE_TYPE_LABEL: instance.tags[tags.TYPE]}
    return {**variables, _LABELS_VARIABLE: {**variables.get(_LABELS_VARIABLE, {}), **ours}}


def _flag(shell: NodeShell) -> str:
    return f'"{NODES_FOLDER}"/{shlex.quote(shell.instance.id)}'
