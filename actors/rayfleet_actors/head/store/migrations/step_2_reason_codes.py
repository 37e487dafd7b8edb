"""Format 2: what format 1 kept only as a sentence becomes state.

Actions and attempts get a `reason_code`. A node's phase `held` parts into `joining`, `ready` and
`draining`, and its `reason` gives way to a `cause`. A need for all cards says `all`, and no longer -1.
Events stay as they were published, and so does a row that cannot be read.
"""

import json
import re
import sqlite3
from collections.abc import Callable
from typing import Any

Record = dict[str, Any]

_PAGE = 2000

# The sentences of the first release, each matched from its start. The first match counts.
_ENDINGS = {
    r"exited with code 0$": "completed",
    r"exited with code (?!None)": "command_failed",
    r"stopped (on request$|by )": "stop_requested",
    r"restarted on request$": "restart_requested",
    r"its service no longer needs it$": "replica_retired",
    r"its owner is gone$": "lease_expired",
    r"the cluster was shut down$": "cluster_shut_down",
    r"\S+, which it depends on, failed$": "dependency_failed",
    r"\S+, which it depends on, was stopped$": "dependency_stopped",
    r"\S+, of its group, failed$": "group_member_failed",
    r"\S+, of its group, was stopped$": "group_member_stopped",
    r"\S+, of its group, starts again$": "group_restarted",
    r"preempted for ": "preempted",
    r"moved so that node ": "consolidated",
    r"node \S+ is about to be reclaimed": "spot_reclaimed",
    r"node \S+ is (drained|being stopped|being restarted|being deleted)$": "node_drained",
    r"node \S+ was lost: |\S+ is no longer part of the cluster$": "node_lost",
    r"node .+, which it asks for, is gone$": "node_gone",
    r"node \S+ no longer knows of it$|the node restarted|its container was removed": "attempt_lost",
    r"its (pod|Job) was deleted|its pod failed: |Kubernetes took its pod away": "attempt_lost",
    r"the cluster file no longer has the pool ": "pool_removed",
    r"There is no secret |The secret .+ was stored under another key": "secret_unavailable",
    r"it ran past its timeout of ": "timeout",
    r"asked for .+ but used |evicted: ": "overrun",
    r"it ran out of GPU memory; raise": "gpu_out_of_memory",
    r"it ran out of |out of memory: ": "out_of_memory",
    r"its health check failed |it failed its health check": "unhealthy",
    r"it was killed, most likely": "command_failed",
    r"card \d+: ": "gpu_lost",
    r"its outputs could not be saved: ": "outputs_not_saved",
    r"command not found: |cannot (run|start)|workdir |the node cannot record": "launch_failed",
    r"(gpu_memory|gpus|gpu_model|cpus|memory|node|spot) is .+, but ": "impossible",
    r"It takes at least |It needs a GPU, but |The cluster has no node type ": "impossible",
    r"The cheapest node type |The limits allow too few |The group's \d+ actions ": "impossible",
}
_ENDING_PATTERNS = [(re.compile(pattern), code) for pattern, code in _ENDINGS.items()]
_CODE_OF_INTENT = {"stop": "stop_requested", "restart": "restart_requested"}

# A node's sentences, with the trigger that each stands for. A pattern's group is the detail.
_CAUSES = {
    r"its agent is starting": "claim_placed",
    r"drained": "drain_asked",
    r"being stopped": "stop_asked",
    r"being restarted": "restart_asked",
    r"being deleted": "delete_asked",
    r"about to be reclaimed by the cloud \((.*)\)": "spot_notice",
    r"stopped on request": "cloud_stopped",
    r"idle, and in the way of a node that is restarting": "in_the_way",
    r"of a type that the cluster file has changed or removed": "type_outdated",
    r"its agent did not answer for (.*)": "agent_silent",
    r"it stopped answering": "missing_too_long",
    r"(.*)": "card_faulty",  # the one sentence that was an agent's own words
}


def apply(db: sqlite3.Connection) -> None:
    _rewrite(db, "actions", "record", _action)
    _rewrite(db, "attempts", "record", _attempt)
    _rewrite(db, "shelves", "value", _node, where="shelf = 'nodes'")


def _rewrite(
    db: sqlite3.Connection, table: str, column: str, convert: Callable[[Record], Record], where: str = "1"
) -> None:
    """Convert a JSON column a page at a time, since a history may be larger than memory."""
    select = f"SELECT rowid, {column} FROM {table} WHERE {where} AND rowid > ? ORDER BY rowid LIMIT {_PAGE}"
    last_row = 0
    while page := db.execute(select, (last_row,)).fetchall():
        for row, text in page:
            try:
                converted = json.dumps(convert(json.loads(text)))
            except (ValueError, TypeError, LookupError, AttributeError):
                continue
            db.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (converted, row))
        last_row = page[-1][0]


def _code_of(sentence: str | None) -> str | None:
    return next((code for pattern, code in _ENDING_PATTERNS if pattern.match(sentence or "")), None)


def _action(record: Record) -> Record:
    return record | {"reason_code": _action_code(record["state"], record["reason"])}


def _action_code(state: str, sentence: str | None) -> str | None:
    if state == "succeeded":
        return "completed"
    if state == "pending" and sentence is None:
        return "submitted"
    if state in ("starting", "running"):
        if not (sentence or "").startswith("stopping: "):
            return None
        sentence = (sentence or "").removeprefix("stopping: ")
    return _code_of(sentence) or "unknown"


def _attempt(record: Record) -> Record:
    need = record["need"]
    if need["gpus"] == -1:
        need = need | {"gpus": "all"}
    return record | {"need": need, "reason_code": _attempt_code(record)}


def _attempt_code(record: Record) -> str | None:
    intent = record["intent"]
    if intent is None and record["ended_at"] is None:
        return None
    if code := _code_of(record["reason"]):
        return code
    return _CODE_OF_INTENT.get(intent, "unknown")


def _node(record: Record) -> Record:
    node = {name: value for name, value in record.items() if name != "reason"}
    node["cause"], node["detail"] = _cause_of(record["reason"])
    if record["phase"] == "held":
        node["phase"] = _phase_in_service(node)
    return node


def _cause_of(sentence: str | None) -> tuple[str | None, str | None]:
    if sentence is not None:
        for pattern, cause in _CAUSES.items():
            if match := re.fullmatch(pattern, sentence, re.DOTALL):
                return cause, match[1] if match.groups() else None
    return None, None


def _phase_in_service(node: Record) -> str:
    if node["leaving"]:
        return "draining"
    return "joining" if node["cause"] == "claim_placed" else "ready"
