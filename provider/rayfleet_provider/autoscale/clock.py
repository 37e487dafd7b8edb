"""The clock of the provider's deadlines."""

import time

_CALENDAR_AT_BOOT = time.time() - time.monotonic()


def steady_time() -> float:
    """Give the calendar time as it was when this process began, plus the time that has really passed."""
    return _CALENDAR_AT_BOOT + time.monotonic()
