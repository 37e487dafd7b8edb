"""Turns what a user wrote into what the scheduler takes, as only this machine can read its files."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rayfleet.client.session import Session
from rayfleet.errors import InvalidInput, LimitExceeded
from rayfleet.protocol.wire import MOST_BATCH
from rayfleet.specs.spelling import field_name, is_remote, own_variable

_ID_LETTERS = "abcdefghjkmnpqrstuvwxyz"
_ID_SIGNS = _ID_LETTERS + "123456789"


def submit(session: Session, path: str, specs: Iterable[Mapping[str, Any]]) -> list[str]:
    actions = prepare(session, specs, with_ids=True)
    if not actions:
        return []
    return list(session.json("POST", path, {"actions": actions, "submitter": submitter()})["ids"])


def submitter() -> dict[str, str]:
    """Give the folder and the PATH from which the user submits."""
    folder = None
    with suppress(OSError):  # it may have been deleted
        folder = os.getcwd()
    given = {"folder": folder, "path": os.environ.get("PATH")}
    return {name: text for name, text in given.items() if text and text.isprintable()}  # JSON is Unicode


def prepare(
    session: Session, specs: Iterable[Any], *, with_ids: bool, upload: bool = True
) -> list[dict[str, Any]]:
    """Upload `code`, read `requirements` files and fill in `env`. The scheduler checks the rest.

    With an id chosen here, a request that has to be repeated is still one action.
    """
    if isinstance(specs, Mapping | str) or not isinstance(specs, Iterable):
        raise InvalidInput("Give a list of actions, each a dict of its fields.")
    actions = [_fields(spec) for spec in specs]
    if len(actions) > MOST_BATCH:
        raise LimitExceeded(f"A batch takes at most {MOST_BATCH} actions, not {len(actions)}; split it.")
    digests: dict[str, str] = {}
    for fields in actions:
        _resolve_files(fields, session if upload else None, digests)
        _resolve_env(fields)
        if hasattr(fields.get("after"), "id"):
            fields["after"] = [fields["after"]]
        if with_ids and fields.get("id") is None:
            fields["id"] = _new_id()
    return actions


def _resolve_files(fields: dict[str, Any], session: Session | None, digests: dict[str, str]) -> None:
    """Replace local `requirements` and `code`. `digests` has the folders that this batch has sent."""
    code = _local(fields.get("code"))
    if fields.get("requirements"):
        from rayfleet.client.requirements import inline_requirements

        fields["requirements"] = inline_requirements(fields["requirements"], code)
    if code is not None:
        from rayfleet.client.code import send_code

        if str(code) not in digests:
            digests[str(code)] = send_code(session, code)
        fields["code"] = digests[str(code)]


def _resolve_env(fields: dict[str, Any]) -> None:
    """Give each variable that is only named the value that it has here."""
    if isinstance(fields.get("env"), str):
        fields["env"] = [fields["env"]]
    if isinstance(fields.get("env"), list | tuple):
        fields["env"] = [_variable(entry) for entry in fields["env"]]


def _fields(spec: Any) -> dict[str, Any]:
    spec = spec.dump() if hasattr(spec, "dump") else spec
    if not isinstance(spec, Mapping):
        raise InvalidInput(f"An action is a dict of its fields, not {spec!r:.60}.")
    # The scheduler takes any letter case, so the fields that are handled here must too.
    fields = {}
    for key, value in spec.items():
        tidy = field_name(key)
        respelt = tidy in ("code", "requirements", "env", "id") and tidy not in spec
        fields[tidy if respelt else key] = value
    return fields


def _local(code: object) -> Path | None:
    if isinstance(code, os.PathLike) or (isinstance(code, str) and code and not is_remote(code)):
        return Path(os.path.expanduser(code))
    return None


def _variable(entry: object) -> object:
    return f"{entry}={own_variable(entry)}" if isinstance(entry, str) and "=" not in entry else entry


def _new_id() -> str:
    """Make a random id. A letter comes first, so that YAML never reads it as a number."""
    first, *rest = os.urandom(12)
    return _ID_LETTERS[first % len(_ID_LETTERS)] + "".join(_ID_SIGNS[byte % len(_ID_SIGNS)] for byte in rest)
