"""Checks the progress that an attempt reports, and lays it over what it reported before."""

import json
import math
from collections.abc import Mapping
from typing import Any, cast

from rayfleet.protocol.views import Progress

MOST_METRICS = 100
MOST_MESSAGE = 1000
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


def parse_progress(body: bytes) -> Progress:
    """Read a report, or raise ValueError. Like Python, it takes NaN and Infinity without quotes too."""
    given: Any = json.loads(body)
    if not isinstance(given, dict) or given.keys() - {"step", "message", "metrics"}:
        raise ValueError("send an object with any of step, message and metrics")
    step = given.get("step")
    if not (step is None or (type(step) is int and abs(step) < 2**63)):
        raise ValueError("step must be a whole number")
    message = given.get("message")
    if not (message is None or (isinstance(message, str) and len(message) <= MOST_MESSAGE)):
        raise ValueError(f"message must be text of at most {MOST_MESSAGE} characters")
    json.dumps(given, ensure_ascii=False).encode()  # refuses half of a surrogate pair
    if "metrics" in given:
        given |= _sorted_out(_checked(given["metrics"]))
    return cast(Progress, given)


def _checked(metrics: object) -> dict[str, float | str]:
    if not isinstance(metrics, dict) or len(metrics) > MOST_METRICS:
        raise ValueError(f"metrics must map at most {MOST_METRICS} names to numbers")
    return {name: _number_or_word(value) for name, value in metrics.items()}


def _number_or_word(value: Any) -> float | str:
    if type(value) is float:
        return value if math.isfinite(value) else json.dumps(value)
    if (type(value) is int and abs(value) < 1e308) or value in _NOT_FINITE:
        return cast(float | str, value)
    raise ValueError(f"each metric must be a number, or one of {', '.join(_NOT_FINITE)}")


def _sorted_out(metrics: Mapping[str, object]) -> dict[str, Any]:
    """Put the numbers under `metrics`, and any words under `not_finite`."""
    words = {name: value for name, value in metrics.items() if isinstance(value, str)}
    numbers = {name: value for name, value in metrics.items() if name not in words}
    return {"metrics": numbers, "not_finite": words} if words else {"metrics": numbers}


def _all_metrics(progress: Progress) -> dict[str, object]:
    return {**progress.get("metrics", {}), **progress.get("not_finite", {})}


def merged(before: Progress | None, news: Progress) -> Progress:
    """Lay news over earlier progress. Past the most metrics, those that were named first are dropped."""
    before = before or {}
    metrics = _all_metrics(before) | _all_metrics(news)
    kept = dict(list(metrics.items())[-MOST_METRICS:])
    rest = {name: value for name, value in (before | news).items() if name != "not_finite"}
    return cast(Progress, rest | _sorted_out(kept))
