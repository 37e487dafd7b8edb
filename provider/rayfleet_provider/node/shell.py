"""How a command reaches a node, and what it finds set there."""

import shlex
import subprocess
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from rayfleet.formats.connection import SshAccess
from rayfleet.formats.text import decode
from rayfleet_provider import tags
from rayfleet_provider.errors import Unreachable
from rayfleet_provider.node.commands import ADDRESS_VARIABLE
from rayfleet_provider.node.processes import mark_of, marking
from rayfleet_provider.node.streaming import Command, failure, not_installed, stream
from rayfleet_provider.values import Config, Instance

# Keys that `ray up` adds to the file's `provider`, which is all of the file that Ray gives a provider.
ACCESS = "access"  # the `auth` and `docker` sections, and the ports of the start commands
ON_HEAD = "on_head"  # true in the head's copy

# Shell text. Inside Ray's container the variable names the host's folder, mounted at the same path.
NODES_FOLDER = "${RAYFLEET_NODES:-$HOME/.rayfleet/nodes}"


@dataclass(frozen=True)
class Ports:
    ray: int = 6379
    dashboard: int = 8265
    api: int = 8281
    gateway: int = 8282


def ssh_access(provider: Config, host: str) -> SshAccess:
    auth = provider[ACCESS]["auth"]
    key = auth.get("ssh_private_key")
    key_path = key and str(Path(key).expanduser().absolute())
    return SshAccess(host, auth["ssh_user"], key_path, auth.get("ssh_proxy_command"))


def execute(
    command: list[str],
    where: str,
    *,
    timeout: float,
    stdin: IO[bytes] | None = None,
    stdout: IO[bytes] | None = None,
    **options: Any,
) -> str:
    """Run without a terminal, and return the output unless it goes to `stdout`."""
    try:
        done = subprocess.run(
            command,
            stdin=stdin or subprocess.DEVNULL,
            stdout=stdout or subprocess.PIPE,
            stderr=subprocess.PIPE,
            timeout=timeout,
            **options,
        )
    except subprocess.TimeoutExpired:
        raise Unreachable(f"{where} did not answer within {timeout:g} s") from None
    except FileNotFoundError:
        raise not_installed(where, command[0]) from None
    if done.returncode:
        raise failure(where, done.returncode, done.stderr)
    return decode(done.stdout or b"")


class NodeShell:
    """A node behind SSH, with Ray on the machine itself or in a container."""

    def __init__(self, provider: Config, cluster_name: str, instance: Instance) -> None:
        self.provider = provider
        self.instance = instance
        self.mark = mark_of(cluster_name, instance.id)
        self.is_head = instance.tags.get(tags.KIND) == tags.HEAD
        self._docker = provider.get(ACCESS, {}).get("docker", {})
        self.container: str | None = self._docker.get("container_name") or None
        self.engine = "podman" if self._docker.get("use_podman") else "docker"

    @property
    def ports(self) -> Ports:
        return Ports(**self.provider[ACCESS]["ports"])

    @property
    def ssh(self) -> SshAccess | None:
        provider = self.provider
        instance = self.instance
        public_head = self.is_head and provider.get("use_external_head_ip")
        private = provider.get(ON_HEAD) or (provider.get("use_internal_ips") and not public_head)
        host = instance.private_ip if private else instance.public_ip
        if provider[ACCESS]["auth"].get("ssh_proxy_use_node_id"):
            host = instance.id
        if host is None:
            raise Unreachable(f"{instance.id} has no {'private' if private else 'public'} address")
        return ssh_access(provider, host)

    def variables(self) -> dict[str, str]:
        variables = {
            "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
            "RAY_worker_niceness": "0",  # actions would inherit Ray's 15, and only root can undo it
            "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
        }
        if self.is_head:
            variables["RAYFLEET_API_PORT"] = str(self.ports.api)
            variables["RAYFLEET_GATEWAY_PORT"] = str(self.ports.gateway)
        if self.instance.private_ip:
            variables[ADDRESS_VARIABLE] = self.instance.private_ip
        return variables

    def preamble(self) -> str:
        """Make the bash that comes before every command."""
        exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in self.variables().items())
        return f"{marking(self.mark)}export {exports} {self._folders()}; "

    def _folders(self) -> str:
        state = f'"{NODES_FOLDER}"/{shlex.quote(self.instance.id)}'
        return f'PATH="$HOME/.rayfleet-env/bin:$PATH" RAYFLEET_STATE_DIR={state}'

    def run(
        self,
        script: str,
        *,
        timeout: float = 60,
        stdin: IO[bytes] | None = None,
        stdout: IO[bytes] | None = None,
    ) -> str:
        """Run bash where Ray runs. Unlike Ray's runners this has a deadline and passes bytes unchanged."""
        arguments, where, options = self._command(script)
        return execute(arguments, where, timeout=timeout, stdin=stdin, stdout=stdout, **options)

    def stream(
        self, script: str, *, silence: float, feed: Iterable[bytes] = ()
    ) -> Generator[bytes, None, None]:
        """Run bash for as long as it takes, unless no byte moves for `silence` seconds. Yields its output."""
        return stream(self._command(script), silence, feed)

    def _command(self, script: str) -> Command:
        inside = [self.engine, "exec", "-i", self.container] if self.container else []
        ssh = self.ssh
        assert ssh is not None
        remote = shlex.join([*inside, "bash", "-c", self.preamble() + script])
        return Command([*ssh.command(), remote], ssh.host, {})

    def end(self) -> None:
        """End all that the node runs, on a machine that lives on. One never set up has nothing to end."""
        script = "[ ! -x ~/.rayfleet-env/bin/ray ] || exec python -m rayfleet_provider.on_node end"
        self.run(script, timeout=200)
