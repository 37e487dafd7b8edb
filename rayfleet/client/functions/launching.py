"""Makes workers' actions from an executor's fields, and refuses early what could not work."""

import hashlib
import os
import re
import sys
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.resources import files
from typing import Any

from rayfleet.client.older_heads import WITH_TERMINALS, require_newer_head
from rayfleet.client.session import Deadline, Session
from rayfleet.client.submission import Draft, plan, submitter
from rayfleet.client.transfers import OnTransfer
from rayfleet.errors import InvalidInput
from rayfleet.protocol.function_workers import PROGRAM_VARIABLE, RUN_PROGRAM
from rayfleet.specs.python_ranges import as_range, can_be_met, check_python, is_a_range
from rayfleet.specs.spelling import is_remote, respelt

OWN_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
LABEL = "executor"
# As in python:3.12-slim, uv:python3.12-bookworm, ray:2.9.0-py310 and pytorch:rocm6.2_ubuntu22.04_py3.10.
_PYTHON_OF_IMAGE = re.compile(r"(?:(?:^|/)python:|:(?:.*[-_.])?py(?:thon)?[-_]?)3\.?(\d\d?)(?!\d)[^/]*$")
_REFUSED = {
    "command": "an executor runs functions; pass them to submit() or map()",
    "script": "an executor runs functions; prepare its workers with initializer",
    "id": "each worker gets an id of its own; give a name instead",
    "group": "workers come and go one by one; remove it",
    "nodes": "a call runs on one node; give max_workers instead",
    "tty": "a worker has no terminal; remove it",
    "pool": "workers cannot be reached in a pool; remove it",
    "keep_running": "workers are started as calls need them; give a longer idle instead",
    "keep_on_failure": "a call that fails raises its exception, and its worker stays; remove it",
}
_OVER_A_KINDS = {"nodes": 1, "tty": False, "keep_running": False, "keep_on_failure": 0}


class Launcher:
    """Checks the fields and uploads their files, so that all workers have the same. Threads may share it."""

    def __init__(self, session: Session, given: Mapping[str, Any], progress: OnTransfer | None) -> None:
        fields = {name: value for name, value in respelt(given).items() if value is not None}
        for name, why in _REFUSED.items():
            if fields.pop(name, None):
                raise InvalidInput(f"{name}: {why}")
        _settle_python(fields)
        require_newer_head(session, "an executor", WITH_TERMINALS)
        self.name = f"executor-{os.urandom(4).hex()}"
        self._session = session
        self._submitter = _submitter()
        self._program = files("rayfleet.client.functions.remote").joinpath("bootstrap.py").read_text("utf-8")
        self._lock = threading.Lock()
        self._draft = Draft(session, [self._completed(fields)], with_ids=False, progress=progress)
        self._draft.preview(partial(plan, session))
        self._fields = self._upload()
        self.retries = int(float(self._fields.get("retries", 0)))
        self.timeout = Deadline(self._fields.get("timeout")).seconds

    def submit(self, keys: Mapping[str, bytes]) -> None:
        """Queue a worker for each id, which admits whoever has its key. It is safe to repeat."""
        try:
            self._submit(keys)
        except InvalidInput:
            # The head keeps an upload only for a while, unless an action uses it.
            with self._lock:
                self._fields = self._upload()
            self._submit(keys)

    def _upload(self) -> dict[str, Any]:
        [fields] = self._draft.upload(check=partial(plan, self._session))
        return fields

    def _submit(self, keys: Mapping[str, bytes]) -> None:
        body = {"actions": [self._action(id, key) for id, key in keys.items()], "submitter": self._submitter}
        self._session.json("POST", "/v1/function-workers", body, patience=0)

    def _action(self, id: str, key: bytes) -> dict[str, Any]:
        fields = self._fields
        return fields | {
            "id": id,
            "command": [*fields["command"], hashlib.sha256(key).hexdigest()],
            "env": {**fields.get("env", {}), PROGRAM_VARIABLE: self._program},
            "labels": _labels(fields.get("labels", {})) | {LABEL: self.name},
            # These two are meant for each call.
            "retries": 0,
            "timeout": None,
        }

    def _completed(self, fields: dict[str, Any]) -> dict[str, Any]:
        defaults = {"name": self.name, **_OVER_A_KINDS}
        may_have_image = fields.get("image") or fields.get("kind")
        if not may_have_image:
            defaults["python"] = OWN_PYTHON
        python = "python3" if may_have_image else "python"
        code = fields.get("code")
        if code and isinstance(code, str | os.PathLike) and not is_remote(os.fspath(code)):
            fields["code"] = os.path.abspath(os.path.expanduser(code))
        return defaults | fields | {"command": [python, "-u", "-c", RUN_PROGRAM, OWN_PYTHON]}


def python_of_image(image: str) -> str | None:
    """Tell an image's Python from its name, where that says it."""
    match = _PYTHON_OF_IMAGE.search(image.partition("@")[0])
    return f"3.{match[1]}" if match else None


def _settle_python(fields: dict[str, Any]) -> None:
    """Refuse another Python than this one, and narrow a range to it."""
    need = f"but this is Python {OWN_PYTHON}, and functions need the same on both sides"
    if given := str(fields.get("python", "")):
        try:
            given = check_python(given)
        except InvalidInput as error:
            raise InvalidInput(f"python: {error}") from None
        if not can_be_met(given, OWN_PYTHON):
            raise InvalidInput(f"python: is {given}, {need}; leave it out, or run this program on {given}")
        if is_a_range(given):
            fields["python"] = f"{given},{as_range(OWN_PYTHON)}"
    image = str(fields.get("image", ""))
    found = python_of_image(image)
    if found and found != OWN_PYTHON:
        raise InvalidInput(
            f"image: {image} has Python {found}, {need}; "
            f"choose an image with {OWN_PYTHON}, or run this program on {found}"
        )


def _labels(labels: Mapping[str, Any] | Sequence[str]) -> dict[str, Any]:
    if isinstance(labels, Mapping):
        return dict(labels)
    return dict(label.split("=", 1) for label in labels)


def _submitter() -> dict[str, str]:
    """Put this Python first on the PATH that the local cloud passes on. A kernel's may not be on it."""
    given = submitter()
    return given | {"path": os.pathsep.join([os.path.dirname(sys.executable), given.get("path", os.defpath)])}
