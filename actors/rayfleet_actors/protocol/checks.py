"""One finding of `rayfleet doctor`, as an agent reports it and the head passes it on."""

from typing import Any, Literal

Check = dict[str, Any]  # with the keys check, status, detail and fix
Status = Literal["ok", "skip", "warn", "fail"]


def finding(check: str, status: Status, detail: str, fix: str | None = None) -> Check:
    return {"check": check, "status": status, "detail": detail, "fix": fix}
