"""Has the scheduler stop actions before their machines end, and waits until their outputs are saved."""

import json
import shlex
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

from rayfleet.errors import FleetError, Unavailable
from rayfleet.protocol.views import ActionView
from rayfleet.protocol.wire import MOST_PAGE
from rayfleet.specs.units import format_seconds, parse_seconds
from rayfleet_provider import notices
from rayfleet_provider.node.shell import NodeShell
from rayfleet_provider.setup import steps

SAVING_SECONDS = 600  # what the wait allows beyond the longest `stop_grace`
PATIENCE_SECONDS = 30  # for a node that does not answer, or a save that fails
_POLL_SECONDS = 0.5
_USUAL_GRACE = 30
_NAMES_SHOWN = 3
_PLACED = "state=starting&state=running"
_NO_SUCH_ROUTE = (404, 405)

# It needs nothing of rayfleet, so it runs on a head of any release. Status 0 stands for no answer.
_ASK = """
import http.client, json, os, sys
token = open(os.path.expanduser("~/.ray/auth_token")).read().strip()
answers = []
for method, path in json.load(sys.stdin):
    api = http.client.HTTPConnection("127.0.0.1", int(os.environ["RAYFLEET_API_PORT"]), timeout=60)
    try:
        api.request(method, path, headers={"authorization": "Bearer " + token})
        reply = api.getresponse()
        answers.append([reply.status, json.loads(reply.read() or "null")])
    except (OSError, ValueError, http.client.HTTPException) as error:
        answers.append([0, {"message": str(error)}])
    api.close()
    print(flush=True)
print(json.dumps(answers))
"""


class NoScheduler(Unavailable):
    """The head can be reached, but its scheduler does not answer."""


class Answer(NamedTuple):
    status: int
    body: Any

    @property
    def is_refusal(self) -> bool:
        return 400 <= self.status < 500

    def content(self) -> Any:
        if not 200 <= self.status < 300:
            raise NoScheduler(f"its scheduler does not answer ({self.body.get('message')})")
        return self.body


class Stopper:
    def __init__(self, shell: NodeShell) -> None:
        self._shell = shell

    def stop_all(self) -> None:
        """Stop every action for good, and have the scheduler accept no more until `reopen`."""
        [answer] = self._ask([("POST", "/v1/shutdown")])
        if answer.status in _NO_SUCH_ROUTE:
            self._wait(self._stop_one_by_one)
        elif self._wait(self._renew_shutdown):
            self._ask([("POST", "/v1/shutdown")])  # with nothing live, it waits for the bucket's copy

    def reopen(self) -> None:
        self._ask([("DELETE", "/v1/shutdown")])

    def _renew_shutdown(self) -> list[ActionView]:
        placed = self._actions(_PLACED)
        if placed:
            self._ask([("POST", "/v1/shutdown")])[0].content()
        return placed

    def _stop_one_by_one(self) -> list[ActionView]:
        """Do what the first release's scheduler allows. It would replace a replica that was stopped."""
        live = [view for view in self._actions(f"{_PLACED}&state=pending") if not view["service"]]
        live.sort(key=lambda view: view["state"] != "pending")  # or those would start in the others' room
        self._ask([("POST", f"{_path_of(view)}/stop") for view in live])
        return live

    def delete_nodes(self, nodes: Collection[str]) -> None:
        """Drain these workers, which requeues their actions, and have the scheduler end them."""
        self._ask([("POST", f"/v1/nodes/{quote(node, safe='')}/delete") for node in nodes])
        self._wait(lambda: [view for view in self._actions(_PLACED) if view["node"] in nodes])

    def save_those_on(self, head: str) -> None:
        """End the attempts on a head that is being replaced, so that the next ones have their outputs."""
        placed = self._actions(_PLACED)
        here = [view for view in placed if view["node"] == head and not (view["service"] or view["lease"])]
        attempts = {(view["id"], view["attempt"]) for view in here}
        if not here:
            return
        answers = self._ask([("POST", _path_that_ends(view)) for view in here])
        for view, answer in zip(here, answers, strict=True):
            if answer.is_refusal:
                raise FleetError(
                    f"{view['id']} runs on it, and cannot be restarted ({answer.body.get('message')}). "
                    f"Mend that, or save its outputs with `rayfleet stop {view['id']}`."
                )
            answer.content()
        self._wait(
            lambda: [view for view in self._actions(_PLACED) if (view["id"], view["attempt"]) in attempts]
        )

    def _wait(self, remaining: Callable[[], list[ActionView]]) -> bool:
        """Wait until no action remains, and say whether any did. Raises if some cannot be saved."""
        views = remaining()
        at_first = views
        limit = max(map(_grace_of, views), default=0) + SAVING_SECONDS
        began = hopeful_at = time.monotonic()
        progress = notices.Progress()
        while views:
            progress.show(f"Waiting up to {format_seconds(limit)} for {_names(views)} to stop and be saved")
            obstacles = self._obstacles(views)
            now = time.monotonic()
            if len(obstacles) < len(views):
                hopeful_at = now
            elif now - hopeful_at >= PATIENCE_SECONDS:
                raise FleetError(" ".join(obstacles[:_NAMES_SHOWN]))
            if now - began > limit:
                raise FleetError(
                    f"{_names(views)} had not stopped and been saved after {format_seconds(limit)}. "
                    "`rayfleet ps` shows when that is done."
                )
            time.sleep(_POLL_SECONDS)
            views = remaining()
        self._warn_of_losses(at_first)
        return bool(at_first)

    def _obstacles(self, views: list[ActionView]) -> list[str]:
        """Say, for each action that cannot be saved as things stand, why not and what would help."""
        nodes = self._ask([("GET", "/v1/nodes")])[0].content()
        silent = {node["id"] for node in nodes if node["state"] == "unreachable"}
        obstacles = []
        for view in views:
            if view.get("unsaved_until"):
                obstacles.append(
                    f"The outputs of {view['id']} cannot be saved: `rayfleet show {view['id']}` says why, "
                    "and `rayfleet rm` makes room."
                )
            elif view["node"] in silent:
                obstacles.append(
                    f"Node {view['node']}, which has the outputs of {view['id']}, does not answer: "
                    "see `rayfleet nodes`."
                )
        return obstacles

    def _warn_of_losses(self, views: list[ActionView]) -> None:
        answers = self._ask([("GET", _path_of(view)) for view in views if view["state"] != "pending"])
        awaited = {view["id"]: view["attempt"] for view in views}
        ended = [answer.body for answer in answers if answer.status == 200]
        lost = [view for view in ended if _has_lost(view, awaited[view["id"]])]
        if lost:
            notices.warn(f"The last outputs of {_names(lost)} were not saved; `rayfleet show` says why.")

    def _actions(self, query: str) -> list[ActionView]:
        views: list[ActionView] = []
        while True:
            after = f"&after={quote(views[-1]['id'], safe='')}" if views else ""
            page = self._ask([("GET", f"/v1/actions?{query}{after}")])[0].content()
            views += page
            if len(page) < MOST_PAGE:
                return views

    def _ask(self, requests: Sequence[tuple[str, str]]) -> list[Answer]:
        if not requests:
            return []
        script = shlex.join(["python", "-I", "-c", _ASK])
        return [Answer(*each) for each in steps.run_on(self._shell, script, [json.dumps(requests).encode()])]


def _path_of(view: ActionView) -> str:
    return f"/v1/actions/{quote(view['id'], safe='')}"


def _path_that_ends(view: ActionView) -> str:
    may_run_again = view["spec"].get("on_node_loss") != "fail"
    return f"{_path_of(view)}/{'restart' if may_run_again else 'stop'}"


def _grace_of(view: ActionView) -> float:
    return parse_seconds(view["spec"].get("stop_grace", _USUAL_GRACE))


def _has_lost(view: ActionView, number: int) -> bool:
    return any(attempt["attempt"] == number and attempt.get("lost") for attempt in view["attempts"])


def _names(views: list[ActionView]) -> str:
    shown = ", ".join(view["id"] for view in views[:_NAMES_SHOWN])
    others = len(views) - _NAMES_SHOWN
    return f"{shown} and {others} more" if others > 0 else shown
