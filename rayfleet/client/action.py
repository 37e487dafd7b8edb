"""A submitted action, and what became of it."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, overload

from rayfleet.client.logs import lines_of, read_log
from rayfleet.client.older_heads import complete_action, require_newer_head
from rayfleet.client.session import POLL, Deadline, Session
from rayfleet.errors import Conflict, WaitTimeout
from rayfleet.protocol.views import ENDED_STATES, ActionView, ReasonCode, SampleView, SliceView, State, Usage
from rayfleet.protocol.wire import MOST_BATCH
from rayfleet.specs.spelling import field_name
from rayfleet.specs.units import format_seconds

if TYPE_CHECKING:
    from datetime import timedelta
    from typing import BinaryIO

    from rayfleet.client.streams import PortForward
    from rayfleet.client.transfers import OnTransfer

    Duration = float | str | timedelta

T = TypeVar("T")
_FRESH_FOR = 0.5
_TIES = ("id", "after", "group", "resume_from")


class _Field(Generic[T]):
    """An attribute that reads the key of its own name from its object's `view`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: "_Fields", owner: type) -> T: ...
    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else instance.view[self._name]


class _Fields:
    name = _Field[str | None]()
    labels = _Field[dict[str, str]]()
    state = _Field[State]()
    reason = _Field[str | None]()
    reason_code = _Field[ReasonCode | None]()
    attempt = _Field[int]()
    exit_code = _Field[int | None]()
    node = _Field[str | None]()
    gpus = _Field[list[SliceView]]()
    peak = _Field[Usage]()
    cost = _Field[float | None]()


class Result(_Fields):
    """An action as it was when the wait for it ended. `view` has every field of `rayfleet show --json`."""

    def __init__(self, view: ActionView) -> None:
        self.id = view["id"]
        self.view = view

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Complete the view when unpickled, as a task on a node of an older release may have returned it."""
        vars(self).update(state)
        complete_action(self.view)

    def _as_json(self) -> str:
        return self.id

    def __repr__(self) -> str:
        return (
            f"Result({self.id!r}, state={self.state!r}, exit_code={self.exit_code}, reason={self.reason!r})"
        )


class Action(_Fields):
    """A submitted action. Its fields follow the cluster, at most half a second behind."""

    def __init__(self, session: Session, id: str, view: ActionView | None = None) -> None:
        self.id = id
        self._session = session
        self._path = f"/v1/actions/{id}"
        self._keep(view)

    @property
    def view(self) -> ActionView:
        """Every field of `rayfleet show --json`."""
        view = self._view
        if view is None or not 0 <= time.time() - self._seen_at < _FRESH_FOR:
            view = self._look()
        return view

    def wait(self, timeout: "Duration | None" = None, *, until: str = "ended") -> Result:
        """Wait until it has `ended`, or is `running` or past that. A failure is a result, not an error."""
        [view] = wait_for(self._session, [self.id], timeout, until, None)
        self._keep(view)
        return Result(view)

    def logs(
        self, follow: bool = False, *, attempt: int | None = None, tail: int | None = None
    ) -> Iterator[str]:
        """Yield the lines of stdout and stderr without their ends: of every attempt in turn, or of one."""
        return lines_of(self.log_bytes(follow, attempt=attempt, tail=tail))

    def log_bytes(
        self, follow: bool = False, *, attempt: int | None = None, tail: int | None = None
    ) -> Iterator[bytes]:
        """Yield the log as it was written, without waiting for the end of a line."""
        return read_log(self._session, self._path, follow, attempt, tail)

    def download(
        self,
        folder: str | os.PathLike[str],
        *,
        only: str | Iterable[str] = (),
        progress: "OnTransfer | None" = None,
    ) -> list[Path]:
        """Fetch its latest saved outputs into the folder, or those that match a glob of `only`.

        Returns the files, which replace any of the same names. What is already right does not travel again.
        """
        from rayfleet.client.outputs import cluster_origin, download, why_no_outputs

        globs = [only] if isinstance(only, str | os.PathLike) else only
        with cluster_origin(self._session, lambda _: self._look()) as origin:
            target = Path(folder).expanduser()
            fetched = download(origin, self._look(), target, list(map(os.fspath, globs)), progress)
        if not fetched.view["has_outputs"] and fetched.view["state"] not in ENDED_STATES:
            raise Conflict(why_no_outputs(fetched.view))
        return fetched.files

    def stop(self, *, discard_outputs: bool = False) -> None:
        """Ask it to stop, and return at once; `wait()` for the end. One that has ended stays as it is.

        `discard_outputs` gives up those that the storage cannot take, so that its node is not kept for them.
        """
        query = {}
        if discard_outputs:
            require_newer_head(self._session, "discarding outputs")
            query["discard_outputs"] = "true"
        self._keep(complete_action(self._session.json("POST", f"{self._path}/stop", query=query)))

    def restart(
        self,
        *,
        same_container: bool = False,
        downstream: bool = False,
        progress: "OnTransfer | None" = None,
        **changes: Any,
    ) -> "list[Action]":
        """Begin a new attempt, with these fields changed.

        `downstream` also restarts the actions that were stopped because of it, and returns those.
        """
        from rayfleet.client.submission import Draft

        body: dict[str, object] = {"same_container": same_container}
        if downstream:
            require_newer_head(self._session, "restarting downstream")
            body["downstream"] = True
        draft = Draft(self._session, [changes], with_ids=False, progress=progress)
        [body["changes"]] = draft.upload(check=self._check_changes)
        view = self._session.json("POST", f"{self._path}/restart", body, repeatable=False)
        others = view.pop("downstream", ())
        self._keep(complete_action(view))
        return [Action(self._session, id) for id in others]

    def delete(self) -> None:
        """Delete it with its logs and outputs, for good. It must have ended."""
        delete_actions(self._session, [self.id])

    def why(self) -> str:
        """Say what it waits for, or why it ended."""
        return str(self._session.json("GET", f"{self._path}/why")["why"])

    def samples(self) -> list[SampleView]:
        """List its use of CPU, memory and cards over time."""
        return list(self._session.json("GET", f"{self._path}/samples"))

    def exec(
        self,
        command: str | Sequence[str | os.PathLike[str]],
        *,
        stdin: "BinaryIO | None" = None,
        stdout: "BinaryIO | None" = None,
        stderr: "BinaryIO | None" = None,
    ) -> int:
        """Run a command beside it, and return the exit code. Output goes to this process's by default."""
        from rayfleet.client.streams import run_beside

        return run_beside(self._session, self._path, command, stdin, stdout, stderr)

    def port_forward(self, port: int, local_port: int = 0) -> "PortForward":
        """Reach one of its ports on this machine's loopback, until the result is closed."""
        from rayfleet.client.streams import PortForward

        return PortForward(self._session, self._path, port, local_port)

    def _check_changes(self, changes: list[dict[str, Any]]) -> None:
        """Try an action with changed inputs as a new one, without what ties it to others."""
        from rayfleet.client.submission import plan

        kept = {name: value for name, value in self.view["spec"].items() if name not in _TIES}
        trial = kept | {field_name(key): value for key, value in changes[0].items()}
        sources = trial["inputs"].items()
        trial["inputs"] = {name: source for name, source in sources if not str(source).startswith("action:")}
        plan(self._session, [trial])

    def _look(self) -> ActionView:
        view = complete_action(self._session.json("GET", self._path))
        self._keep(view)
        return view

    def _keep(self, view: ActionView | None) -> None:
        self._view = view
        self._seen_at = time.time()

    def _as_json(self) -> str:
        return self.id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Action) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"Action({self.id!r})"


def delete_actions(session: Session, names: Sequence[str]) -> list[str]:
    require_newer_head(session, "deleting actions")
    return list(session.json("POST", "/v1/delete", {"ids": names}, repeatable=False)["ids"])


def wait_for(
    session: Session,
    names: Iterable[str],
    timeout: object,
    until: str,
    progress: Callable[[list[Result]], object] | None,
) -> list[ActionView]:
    """Wait until all the actions have come as far as `until`, and give their views in the order asked."""
    deadline = Deadline(timeout)
    reached = (*ENDED_STATES, "running") if until == "running" else ENDED_STATES
    names = list(names)
    views: dict[str, ActionView] = {}
    waiting = list(dict.fromkeys(names))
    while waiting:
        pace = POLL if progress is None else _reporting_pace(len(waiting))
        ids = [_id_of(name, views) for name in waiting]
        views.update(zip(waiting, _poll(session, ids, until, deadline, pace), strict=True))
        waiting = [name for name in waiting if views[name]["state"] not in reached]
        if progress:
            progress([Result(view) for view in views.values()])
        if waiting and not deadline.left():
            raise WaitTimeout(_still_waiting(views[waiting[0]], len(waiting) - 1, deadline))
    return [views[name] for name in names]


def _reporting_pace(actions: int) -> float:
    """Give the seconds between reports. Each has a view of every action, so many are reported less often."""
    return min(POLL, 0.5 + actions / 200)


def _id_of(name: str, views: dict[str, ActionView]) -> str:
    """Use an action's id as soon as it is known, since its name may come to mean a newer action."""
    return views[name]["id"] if name in views else name


def _poll(session: Session, ids: list[str], until: str, deadline: Deadline, pace: float) -> list[ActionView]:
    """Fetch the actions' views in batches. Only the first batch waits, for `pace` seconds at most."""
    views: list[ActionView] = []
    for start in range(0, len(ids), MOST_BATCH):
        body = {"ids": ids[start : start + MOST_BATCH], "until": until}
        query = {"wait": 0 if start else deadline.left(pace)}
        views += map(complete_action, session.poll("POST", "/v1/wait", body, deadline, query=query))
    return views


def _still_waiting(view: ActionView, others: int, deadline: Deadline) -> str:
    reason = f" ({view['reason'].rstrip('.')})" if view["reason"] else ""
    more = f", and {others} more have not ended" if others else ""
    took = format_seconds(deadline.seconds)
    return f"After {took}, action {view['id']} is still {view['state']}{reason}{more}. Nothing was stopped."
