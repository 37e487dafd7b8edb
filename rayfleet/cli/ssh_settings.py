"""The settings by which OpenSSH reaches actions, written so that no name or path can change their meaning."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence

from rayfleet.client.http import HttpTransport
from rayfleet.client.locate import Address, Recorded, find_transport
from rayfleet.errors import InvalidInput
from rayfleet.formats.connection import clusters_folder

USUAL_SUFFIX = "rayfleet"
_SUFFIX = re.compile(r"[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*")
_FIXED_SETTINGS = {
    # The way to the head has checked who is at each end, so a host's key has nothing to add.
    "StrictHostKeyChecking": "no",
    "UserKnownHostsFile": "/dev/null",  # Windows' OpenSSH knows this name, and would make a file called `nul`
    "LogLevel": "ERROR",  # or it says each time that it has added the key
    "CanonicalizeHostname": "no",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "ServerAliveInterval": "30",
    "ServerAliveCountMax": "4",
}


def cluster_words(cluster: str | None) -> list[str]:
    """Name the cluster that is meant now, so that the words mean it from any folder and environment."""
    transport = find_transport(cluster, None)
    locator = transport.locator if isinstance(transport, HttpTransport) else None
    home = ["--home", str(clusters_folder().parent.absolute())] if os.environ.get("RAYFLEET_HOME") else []
    if isinstance(locator, Recorded):
        return ["--cluster", locator.name, *home]
    if isinstance(locator, Address):
        return ["--cluster", locator.locate().url, *home]
    return []  # inside a cluster, which has no other name for itself


def settings(words: Sequence[str], action: str | None = None, platform: str = sys.platform) -> dict[str, str]:
    """Give OpenSSH's settings. `words` are the proxy's options, and without `action` it is told the host."""
    # -P keeps a folder named `rayfleet`, where ssh happens to be run, from being imported.
    command = [
        sys.executable,
        "-P",
        "-m",
        "rayfleet",
        "ssh-proxy",
        *words,
        "--",
        *([action] if action else []),
    ]
    for word in command:
        if not word.isprintable():
            raise InvalidInput(f"OpenSSH's settings cannot hold {word!r}; rename it without such characters.")
    if platform == "win32":  # where no shell reads the line
        line = subprocess.list2cmdline(command)
        host = '"%n"'
    else:
        line = shlex.join(command)
        host = "'%n'"
    line = line.replace("%", "%%")
    return {"ProxyCommand": line if action else f"{line} {host}", **_FIXED_SETTINGS}


def config_text(words: Sequence[str], suffix: str, platform: str = sys.platform) -> str:
    """Write the block for ~/.ssh/config that serves every action, as the host ID.SUFFIX."""
    if not _SUFFIX.fullmatch(suffix) or len(suffix) > 63:
        raise InvalidInput(f"{suffix[:80]!r} cannot end a host's name; use letters, digits, _ - and dots.")
    # A host's name may come from a stranger's repository, and must not get out of its quotes.
    lines = [f'Host *.{suffix} "!*\'*"']
    for name, value in settings([*words, "--suffix", suffix], platform=platform).items():
        lines.append(f"    {name} {value}")
    return "\n".join(lines)
