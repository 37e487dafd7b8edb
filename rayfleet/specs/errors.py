"""Lets the errors that the first release pickled be opened, as their pickles name this module.

Ray pickles what a task raises, and its node may still have that release. Code imports `rayfleet.errors`.
"""

from rayfleet.errors import (  # noqa: F401
    ActionTooLarge,
    Conflict,
    FleetError,
    InvalidInput,
    LimitExceeded,
    NotFound,
    StoreError,
    Unauthorized,
    Unavailable,
    WaitTimeout,
)
