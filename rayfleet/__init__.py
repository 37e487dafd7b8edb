"""Ask a Ray cluster for GPU memory instead of GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING

from rayfleet.errors import (
    ActionTooLarge,
    Conflict,
    FleetError,
    InvalidInput,
    LimitExceeded,
    NotFound,
    Unauthorized,
    Unavailable,
    WaitTimeout,
)

__all__ = [
    "Action",
    "ActionTooLarge",
    "BrokenPool",
    "Conflict",
    "Fleet",
    "FleetError",
    "InvalidInput",
    "Lease",
    "LimitExceeded",
    "NotFound",
    "Result",
    "Unauthorized",
    "Unavailable",
    "WaitTimeout",
    "WorkerDied",
    "checkpoint",
    "connect",
    "report",
]

# Ray pickles what a task raises. Under its public name, an error opens in a driver of any release.
for _error in globals().copy().values():
    if isinstance(_error, type) and issubclass(_error, FleetError):
        _error.__module__ = __name__

if TYPE_CHECKING:
    from rayfleet.client.action import Action, Result
    from rayfleet.client.fleet import Fleet, connect
    from rayfleet.client.functions.errors import BrokenPool, WorkerDied
    from rayfleet.client.lease import Lease
    from rayfleet.client.progress import checkpoint, report
else:
    # Every process of a cluster imports this package, and few of them need the SDK.
    _MODULES = {
        "Action": "action",
        "Result": "action",
        "Fleet": "fleet",
        "connect": "fleet",
        "BrokenPool": "functions.errors",
        "WorkerDied": "functions.errors",
        "Lease": "lease",
        "checkpoint": "progress",
        "report": "progress",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'rayfleet' has no attribute {name!r}")
        return getattr(import_module(f"rayfleet.client.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
