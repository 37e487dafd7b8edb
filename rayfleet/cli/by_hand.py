"""What `shell`, `run -it` and `attach` do with an action's terminal, and how they wait for its end."""

import time
from typing import Any

from rayfleet import Action, Fleet, Result
from rayfleet.cli.following import await_actions
from rayfleet.cli.output import duration, say
from rayfleet.cli.progress import Progress
from rayfleet.cli.wording import standing
from rayfleet.client import local_terminal, terminals
from rayfleet.client.conversation import LEAVING_KEYS
from rayfleet.protocol.terminals import SIZE_VARIABLES, USERS_SHELL
from rayfleet.protocol.views import ActionView
from rayfleet.protocol.wire import kept_failure_of

SHELL_TIMEOUT = "8h"


def as_a_shell(fields: dict[str, Any]) -> dict[str, Any]:
    """Fill in what a shell is, unless the flags say otherwise."""
    shell: dict[str, Any] = {"name": "shell", "timeout": SHELL_TIMEOUT, "on_node_loss": "fail"}
    if not fields.keys() & {"command", "script"}:
        shell["command"] = USERS_SHELL
    if "image" in fields:
        shell["entrypoint"] = ""  # or the shell would be the arguments of the image's own program
    if "kind" in fields:  # which may be that of a server, and start it again
        shell |= {"keep_running": False, "retries": 0}
    return shell | fields | {"tty": True}


def fit_to_terminal(spec: dict[str, Any]) -> None:
    """Have an action with `tty` start on a terminal like this one."""
    env = spec.get("env") or {}
    # With an id, the same fields must make the same action, whatever the size of the window.
    if spec.get("tty") is True and local_terminal.is_there() and isinstance(env, dict) and "id" not in spec:
        terminal = local_terminal.describe()
        size = dict(zip(SIZE_VARIABLES, map(str, terminal.size), strict=True))
        spec["env"] = {"TERM": terminal.term, **size, **env}


def can_attach(view: ActionView) -> bool:
    return bool(view["spec"].get("tty")) and local_terminal.is_there()


def use_terminal(
    fleet: Fleet, action: Action, view: ActionView, *, from_its_start: bool
) -> ActionView | None:
    """Stay on a started action's terminal, through all its attempts. Gives None if the user detaches."""
    if view["state"] == "running":
        say(" ".join(filter(None, (f"{LEAVING_KEYS} detaches.", _bound_of(view)))))
    while True:
        attempt = view["attempt"]
        if not terminals.attach(fleet._session, action._path, attempt, from_its_start=from_its_start):
            _say_detached(view)
            return None
        view = await_end_or_keeping(fleet, action, attempt)
        if view["attempt"] == attempt:
            return view
        why = next((each["reason"] for each in view["attempts"] if each["attempt"] == attempt), None)
        say(f"Attempt {attempt} has ended ({why}). It starts again, on a new terminal.")
        [view] = await_actions(fleet, [action.id], until="running")
        from_its_start = True


class _Settled(Exception):
    """Ends a wait early."""

    def __init__(self, view: ActionView) -> None:
        self.view = view


def await_end_or_keeping(fleet: Fleet, action: Action, attempt: int | None = None) -> ActionView:
    """Wait until an action has ended or is kept after a failure, or until it is past this attempt."""

    def look(seen: list[Result]) -> None:
        view = seen[0].view
        if kept_failure_of(view) or attempt not in (None, view["attempt"]):
            raise _Settled(view)
        progress.update(standing([view]))

    try:
        with Progress() as progress:
            return fleet.wait([action], progress=look)[0].view
    except _Settled as settled:
        return settled.view


def _bound_of(view: ActionView) -> str | None:
    timeout = view["spec"].get("timeout")
    if not (timeout and view["started_at"]):
        return None
    return f"Its timeout ends it in {duration(max(0, view['started_at'] + timeout - time.time()))}."


def _say_detached(view: ActionView) -> None:
    """Say it from what is known, as the cluster may be out of reach."""
    id = view["id"]
    bound = _bound_of(view) or "It has no timeout."
    say(f"Detached. {id} runs on, and is billed, until it ends. {bound}")
    say(f"  Attach again: rayfleet attach {id}")
    say(f"  End it now:   rayfleet stop {id}")
