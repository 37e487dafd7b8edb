"""Looks for an action's secrets in what its build has made, before that is stored."""

import threading
from collections.abc import Iterable
from urllib.parse import quote

from rayfleet.storage.transfers import Cancelled
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.protocol.masking import SHORTEST_MASKED

_READ_BYTES = 4 * 2**20


def forms_of_secrets(job: Job) -> list[bytes]:
    """Give each secret as it is, and as a URL spells it."""
    values = (value.strip().encode(errors="surrogateescape") for value in job.launch.secrets.values())
    telling = [value for value in values if len(value) >= SHORTEST_MASKED]
    return sorted({*telling, *(quote(value, safe="").encode() for value in telling)})


def file_with_secret(files: Iterable[str], secrets: list[bytes], cancelled: threading.Event) -> str | None:
    """Name the first of these files that has a secret in it. Blocks."""
    if not secrets:
        return None
    overlap = max(map(len, secrets))
    for path in files:
        with open(path, "rb") as file:
            tail = b""
            while block := file.read(_READ_BYTES):
                if cancelled.is_set():
                    raise Cancelled("The search was cancelled.")
                data = tail + block
                if any(secret in data for secret in secrets):
                    return path
                tail = data[-overlap:]
    return None
