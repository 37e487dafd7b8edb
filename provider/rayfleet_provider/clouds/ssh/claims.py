"""A machine's claim file, which says what cluster has it, and the shell scripts that read and change it.

The file is on the machine itself, so that every head and every teammate sees the same, and two clusters that
list one machine never both take it.
"""

import json
import re
import shlex

from pydantic import BaseModel, ConfigDict

from rayfleet.errors import NewerFormat
from rayfleet.storage.versions import Format
from rayfleet_provider.errors import UnreadableRecord
from rayfleet_provider.tags import CLUSTER_TAG

FORMAT = Format("claim file")

_FILE = '"$HOME/.rayfleet/claims/$(uname -n).json"'  # by name, as machines may share a home
_EXISTS = "claimed"  # tells an empty file, as a power cut can leave, from no file
_CLUSTER = re.compile(rf'"{CLUSTER_TAG}":\s*"([^"]+)"')

READ_SCRIPT = f"{{ [ ! -e {_FILE} ] || {{ echo {_EXISTS}; cat {_FILE}; }}; }}"


class Claim(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True)  # keeps the fields that a later release adds

    id: str
    host: str
    key: str
    at: float
    tags: dict[str, str]

    @property
    def cluster(self) -> str | None:
        return self.tags.get(CLUSTER_TAG)


class UnreadableClaim(UnreadableRecord):
    """A claim file is damaged or newer. `cluster` is its owner, if that much can still be made out."""

    cluster: str | None = None


def parse(reply: str, host: str) -> Claim | None:
    """Turn what `READ_SCRIPT` printed into the machine's claim, or None if it is free."""
    if not reply:
        return None
    text = reply.removeprefix(_EXISTS)
    try:
        return Claim.model_validate(FORMAT.upgrade(json.loads(text), f"on {host}"))
    except NewerFormat as newer:
        error = UnreadableClaim(str(newer))
    except ValueError:
        error = UnreadableClaim(f"{host} has a damaged claim; remove it from ~/.rayfleet/claims there.")
    if owner := _CLUSTER.search(text):
        error.cluster = owner[1]
    raise error


def take_script(claim: Claim) -> str:
    """Make the script that stores the claim unless there is one, and then reads the one that counts."""
    draft = f"{_FILE}.{claim.id}"
    return (
        f'umask 077; mkdir -p "$HOME/.rayfleet/claims" && {_write(claim, draft)}'
        f" && {{ ln {draft} {_FILE} 2>/dev/null; rm {draft}; {READ_SCRIPT}; }}"
    )


def update_script(claim: Claim) -> str:
    """Make the script that rewrites the claim. It fails if the file is now another's, or of a newer format.

    A file of an older format is first copied, since this write is what migrates it.
    """
    known_formats = [_has_format(FORMAT.current)]
    for older in range(1, FORMAT.current):
        known_formats.append(f"{{ {_has_format(older)} && cp {_FILE} {_FILE}.format-{older}; }}")
    draft = f"{_FILE}.new"
    return (
        f"umask 077; {_is_still(claim)} && {{ {' || '.join(known_formats)}; }}"
        f" && {_write(claim, draft)} && mv {draft} {_FILE}"
    )


def give_back_script(claim: Claim, cleanup: list[str]) -> str:
    """Make the script that cleans up and removes the claim, if it is still this one, then reads again."""
    steps = "; ".join([*cleanup, f"rm {_FILE}"])
    return f"{{ ! {_is_still(claim)} || {{ {steps}; }}; }} && {READ_SCRIPT}"


def _write(claim: Claim, path: str) -> str:
    text = json.dumps(FORMAT.stamp(claim.model_dump()))
    return f"printf %s {shlex.quote(text)} >{path}"


def _is_still(claim: Claim) -> str:
    return f"grep -qF {shlex.quote(json.dumps(claim.id))} {_FILE} 2>/dev/null"


def _has_format(number: int) -> str:
    return f"""grep -q '^{{"format": {number},' {_FILE}"""
