"""A submitted action, and what became of it."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, overload

from rayfleet.client.logs import read_group_log, read_log
from rayfleet.client.older_heads import complete_action, require_newer_head
from rayfleet.client.session import Deadline, Session
from rayfleet.client.waiting import wait_for
from rayfleet.errors import Conflict, InvalidInput
from rayfleet.protocol.lines import lines_of
from rayfleet.protocol.views import (
    ENDED_STATES,
    ActionView,
    Progress,
    ReasonCode,
    SampleView,
    SliceView,
    State,
    Usage,
)
from rayfleet.specs.spelling import field_name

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
    progress = _Field[Progress | None]()

    @property
    def metrics(self) -> dict[str, float]:
        """The latest value of each metric that it has reported, NaN and infinities included."""
        progress = self.progress or {}
        not_finite = {name: float(word) for name, word in progress.get("not_finite", {}).items()}
        return progress.get("metrics", {}) | not_finite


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
        """Wait until it has `ended`, or is `running` or past that. A failure is a result, not an error.

        An attempt that is being ended, as after `restart()`, does not count as running.
        """
        [view] = wait_for(self._session, [self.id], Deadline(timeout), until, None)
        self._keep(view)
        return Result(view)

    def logs(
        self,
        follow: bool = False,
        *,
        attempt: int | None = None,
        tail: int | None = None,
        group: bool = False,
    ) -> Iterator[str]:
        """Yield the lines of stdout and stderr without their ends: of every attempt in turn, or of one.

        `group` gives those of all its group, or of its Ray workers too, with prefixes such as `[rank 1]`.
        """
        return lines_of(self.log_bytes(follow, attempt=attempt, tail=tail, group=group))

    def log_bytes(
        self,
        follow: bool = False,
        *,
        attempt: int | None = None,
        tail: int | None = None,
        group: bool = False,
    ) -> Iterator[bytes]:
        """Yield the log as it was written, without waiting for the end of a line."""
        read = read_group_log if group else read_log
        return read(self._session, self._path, follow, attempt, tail)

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
        target = Path(folder).expanduser()
        with suppress(OSError):  # it is reported if there is anything to write
            target.mkdir(parents=True, exist_ok=True)
        with cluster_origin(self._session, lambda _: self._look()) as origin:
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
        draft = Draft(self._session, [changes], with_ids=False, progress=progress, form="changes")
        [body["changes"]] = draft.upload(check=self._check_changes)
        view = self._session.json("POST", f"{self._path}/restart", body, repeatable=False)
        others = view.pop("downstream", ())
        self._keep(complete_action(view))
        return [Action(self._session, id) for id in others]

    def delete(self) -> None:
        """Delete it with its logs and outputs, for good. It must have ended."""
        delete_actions(self._session, [self.id])

    def why(self) -> str:
        """Say what it waits for, or why it ended. If it has failed, the end of its log follows."""
        sentence, log = self._why()
        if not log:
            return sentence
        return "\n".join([sentence, "", "The end of its log:", *(f"  {line}".rstrip() for line in log)])

    def _why(self) -> tuple[str, list[str]]:
        answer = self._session.json("GET", f"{self._path}/why")
        return answer["why"], answer.get("log", [])

    def samples(self) -> list[SampleView]:
        """List its use of CPU, memory and cards over time."""
        return list(self._session.json("GET", f"{self._path}/samples"))

    def exec(
        self,
        command: str | Sequence[str | os.PathLike[str]] | None = None,
        *,
        tty: bool = False,
        stdin: "BinaryIO | None" = None,
        stdout: "BinaryIO | None" = None,
        stderr: "BinaryIO | None" = None,
    ) -> int:
        """Run a command beside it, and return the exit code. Output goes to this process's by default.

        With `tty` it takes over this process's terminal, and the default command is a shell.
        """
        from rayfleet.client.streams import run_beside
        from rayfleet.client.terminals import exec_on_terminal

        if tty and (stdin or stdout or stderr):
            raise InvalidInput(
                "With tty it uses this process's terminal; leave out stdin, stdout and stderr."
            )
        if tty:
            return exec_on_terminal(self._session, self._path, command)
        if command is None:
            raise InvalidInput("Give a command, or tty=True for a shell.")
        return run_beside(self._session, self._path, command, stdin, stdout, stderr)

    def attach(self) -> bool:
        """Join this process's terminal to that of an action with `tty`, once it runs.

        Returns True when its command has ended, and False if the user has detached.
        """
        from rayfleet.client import local_terminal, terminals

        local_terminal.require_terminal("attach()", "To follow its output, use logs(follow=True).")
        view = self._look()
        terminals.check_attachable(view)
        attempt = self.wait(until="running").attempt
        return terminals.attach(self._session, self._path, attempt, from_its_start=view["state"] != "running")

    def port_forward(self, port: int, local_port: int = 0) -> "PortForward":
        """Reach one of its ports on this machine's loopback, until the result is closed."""
        from rayfleet.client.streams import PortForward

        return PortForward(self._session, self._path, port, local_port)

    def _check_changes(self, changes: list[dict[str, Any]], tree_sizes: dict[str, int]) -> None:
        """Try an action with changed inputs as a new one, without what ties it to others."""
        from rayfleet.client.submission import plan

        kept = {name: value for name, value in self.view["spec"].items() if name not in _TIES}
        trial = kept | {field_name(key): value for key, value in changes[0].items()}
        sources = trial["inputs"].items()
        trial["inputs"] = {name: source for name, source in sources if not str(source).startswith("action:")}
        plan(self._session, [trial], tree_sizes)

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
