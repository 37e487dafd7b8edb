"""The engine and the log-ins that the `docker` command would use now, read from its own files.

The SDK reads them once, finds no context without a config.json, and waits for a credential helper for ever.
"""

import hashlib
import json
import os
import subprocess
from pathlib import Path
from typing import Any

from docker import auth
from docker.errors import DockerException

from rayfleet.specs.container_rules import USUAL_SOCKET
from rayfleet_actors.agent.errors import LaunchFailed

Login = dict[str, Any]  # as Docker's API takes it
_HELPER_SECONDS = 30


class BadSettings(LaunchFailed):
    """Its message is written as `cause; fix`."""


def chosen_socket() -> str:
    """Find the engine's socket: by DOCKER_HOST, or else DOCKER_CONTEXT, or else `docker context use`."""
    host = os.environ.get("DOCKER_HOST", "").strip() or _host_of_context()
    if not host.startswith("unix://"):
        raise BadSettings(
            f"the docker command uses {host[:100]}, but containers must mount this node's folders; "
            "let DOCKER_HOST or the context name a unix:// socket"
        )
    return host.removeprefix("unix://") or USUAL_SOCKET


def _host_of_context() -> str:
    name = str(os.environ.get("DOCKER_CONTEXT") or _config().get("currentContext") or "default")
    if name == "default":
        return f"unix://{USUAL_SOCKET}"
    file = _folder() / "contexts" / "meta" / hashlib.sha256(name.encode()).hexdigest() / "meta.json"
    try:
        return str(json.loads(file.read_bytes())["Endpoints"]["docker"]["Host"])
    except (OSError, ValueError, KeyError, TypeError):
        raise BadSettings(
            f"Docker's context {name[:100]!r} cannot be read; choose one that `docker context ls` lists"
        ) from None


def _folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"))


def _config() -> dict[str, Any]:
    """Read config.json. As for the command, one that cannot be read is empty."""
    try:
        return dict(json.loads((_folder() / "config.json").read_text("utf-8-sig")))
    except (OSError, ValueError, TypeError):
        return {}


def login_for(registry: str) -> Login | None:
    """Find the node's own log-in for a registry. Blocks while a credential helper runs."""
    config = _config()
    server = auth.INDEX_URL if registry == auth.INDEX_NAME else registry
    try:
        helper = (config.get("credHelpers") or {}).get(server, config.get("credsStore"))
        if helper:
            return _ask_helper(f"docker-credential-{helper}", server)
        stored = auth.AuthConfig({"auths": auth.parse_auth(config.get("auths") or {})})
        return stored.resolve_authconfig(registry) or None
    except (ValueError, TypeError, AttributeError, DockerException):
        raise BadSettings(
            f"the log-ins in {_folder() / 'config.json'} cannot be read; run `docker login` again"
        ) from None


def _ask_helper(program: str, server: str) -> Login | None:
    fix = f"make `echo {server} | {program} get` work on the node"
    try:
        done = subprocess.run(
            [program, "get"], input=server.encode(), capture_output=True, timeout=_HELPER_SECONDS
        )
        if b"credentials not found" in done.stdout:  # the words that the helpers' protocol fixes
            return None
        done.check_returncode()
        answer = json.loads(done.stdout)
        user, secret = answer["Username"], answer["Secret"]
    except (OSError, subprocess.SubprocessError) as error:
        raise BadSettings(f"{program} gave no log-in ({error}); {fix}") from None
    except (ValueError, KeyError, TypeError):
        raise BadSettings(f"the answer of {program} cannot be read; {fix}") from None
    if user == auth.TOKEN_USERNAME:
        return {"identitytoken": secret, "serveraddress": server}
    return {"username": user, "password": secret, "serveraddress": server} if secret else None
