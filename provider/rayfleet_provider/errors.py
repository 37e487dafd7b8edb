"""What a cloud can answer. Each cloud translates its own codes once; the type decides what happens next."""

from collections.abc import Callable, Iterable

from rayfleet.errors import FleetError


class CloudError(FleetError):
    """The message is the cloud's own cause, with the fix where there is one."""

    kind = "other"  # the label under which such errors are counted


class NoCapacity(CloudError):
    """The zone has none of this type now. Nothing was launched; another zone may do."""

    kind = "no_capacity"


class QuotaExceeded(CloudError):
    """The account may not have more. Nothing was launched; another zone may do."""

    kind = "quota"


class Throttled(CloudError):
    """Too many calls. Nothing was done; the same call can be repeated."""

    kind = "throttled"


class Unreachable(CloudError):
    """No clear answer came, so the call may have taken effect. Repeat it only with the same key."""

    kind = "unreachable"


class InstanceNotFound(CloudError):
    """The cloud knows no such machine: it is gone, or too new to show."""

    kind = "not_found"


class Denied(CloudError):
    """The credentials are missing or not allowed to do this. Repeating cannot help."""

    kind = "denied"


class BadConfig(CloudError):
    """The cloud refuses something that the cluster file says. Repeating cannot help."""

    kind = "bad_config"


class UnreadableRecord(BadConfig):
    """A stored record is damaged or of a newer format. What it describes must not be taken for gone."""


def try_all(steps: Iterable[Callable[[], object]]) -> None:
    """Run every step, then raise the first error."""
    errors = []
    for step in steps:
        try:
            step()
        except CloudError as error:
            errors.append(error)
    if errors:
        raise errors[0]
