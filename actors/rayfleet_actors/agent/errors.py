"""The errors by which any part of the agent fails an attempt's start."""

import errno
import ssl
from collections.abc import Iterator

from rayfleet.errors import FleetError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_BROKEN_DISK = (errno.EROFS, errno.EIO, errno.EUCLEAN, errno.ESTALE)
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ENOBUFS)


class LaunchFailed(FleetError):
    """The attempt cannot start; the message is its reason."""


class NodeFault(LaunchFailed):
    """The node is to blame, and the attempt would have started on another."""


def is_of_the_node(number: int | None) -> bool:
    """Whether a system call's error tells of the machine's state, whatever was asked of it."""
    return number in (*_NO_ROOM, *_BROKEN_DISK, *_EXHAUSTED)


def blames_the_node(error: BaseException) -> bool:
    """Whether an error is the node's fault, or was raised on account of one that is."""
    return any(map(_is_the_nodes, _with_causes(error)))


def is_for_lack_of_room(error: BaseException) -> bool:
    return _has_cause(error, _NO_ROOM)


def is_of_broken_disk(error: BaseException) -> bool:
    return _has_cause(error, _BROKEN_DISK)


def _has_cause(error: BaseException, numbers: tuple[int, ...]) -> bool:
    return any(_errno_of(each) in numbers for each in _with_causes(error))


def _errno_of(error: BaseException) -> int | None:
    # TLS has numbers of its own, and that of a broken connection is the same as EIO.
    return error.errno if isinstance(error, OSError) and not isinstance(error, ssl.SSLError) else None


def _is_the_nodes(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return is_of_the_node(_errno_of(error))
    has_no_thread = isinstance(error, RuntimeError) and "can't start new thread" in str(error)
    return has_no_thread or isinstance(error, NodeFault | MemoryError)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Each step of a start rewords the errors of the one below it, but the original stays attached."""
    while error:
        yield error
        error = error.__context__
