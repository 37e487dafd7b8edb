"""Keeps the node of an interactive `run` warm, so that a pause to think does not cost a boot."""

import sys
from typing import Any

from rayfleet import Fleet
from rayfleet.client.older_heads import WITH_TERMINALS
from rayfleet.specs.spelling import field_name

_WARM_FOR = "5m"
# A kind may bring a pool or a keep_warm of its own. With an id, the same fields must make the same action.
_DECIDED_BY = {"keep_warm", "pool", "kind", "id"}


def keep_warm_by_default(fleet: Fleet, spec: dict[str, Any]) -> str | None:
    """Add `keep_warm` to an action that a person runs by hand. Gives what to tell them, if it did."""
    is_by_hand = all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stdout))
    given = {field_name(key) for key, value in spec.items() if value is not None}
    if not is_by_hand or given & _DECIDED_BY or (fleet._about["protocol"] or 1) < WITH_TERMINALS:
        return None
    spec["keep_warm"] = _WARM_FOR
    return f"Its node is kept warm, and billed, for {_WARM_FOR} after it ends. --keep-warm 0 turns that off."
