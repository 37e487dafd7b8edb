"""A Python that is as near to one on Windows or macOS as a Linux can be.

    run_as("win32", "-m", "rayfleet", "ps", env=...)      # or a script's path in place of `-m MODULE`

Ray, and the modules and attributes that the system lacks, are not there. To rayfleet's code alone,
`sys.platform` has the system's name, as the standard library and others must still get on with this kernel.
Paths, the console and the disk stay those of Linux. The system `darwin+ray` keeps Ray.
"""

import os
import runpy
import select
import selectors
import signal
import socket
import subprocess
import sys
import time

SYSTEMS = ("win32", "darwin")

_NOT_ON_MACOS = {
    os: "O_PATH O_DIRECT O_NOATIME O_TMPFILE sched_getaffinity sched_setaffinity pidfd_open memfd_create "
    "eventfd pipe2 posix_fallocate posix_fadvise fdatasync copy_file_range splice getxattr setxattr "
    "listxattr removexattr getresuid waitid",
    socket: "SO_PEERCRED TCP_KEEPIDLE TCP_QUICKACK TCP_USER_TIMEOUT TCP_CORK SOCK_CLOEXEC SOCK_NONBLOCK",
    signal: "pidfd_send_signal sigtimedwait sigwaitinfo SIGRTMIN",
    select: "epoll",
    time: "CLOCK_BOOTTIME",
}
_NOR_ON_WINDOWS = {
    None: "fcntl termios tty pty pwd grp resource readline syslog uvloop",
    os: "O_NOFOLLOW O_NONBLOCK O_DIRECTORY O_CLOEXEC pread pwrite readv writev fchmod fchown chown lchown "
    "getuid geteuid getgid getegid fork register_at_fork setsid getsid getpgid killpg openpty mkfifo "
    "statvfs uname getloadavg set_blocking get_blocking ttyname lockf",
    socket: "AF_UNIX SO_REUSEPORT MSG_DONTWAIT",
    signal: "SIGHUP SIGKILL SIGQUIT SIGPIPE SIGWINCH SIGUSR1 SIGUSR2 SIGALRM SIGCHLD SIGTSTP SIGCONT "
    "SIGSTOP alarm setitimer pause pthread_kill pthread_sigmask",
    select: "poll",
}


def run_as(system, *words, **options):
    command = [sys.executable, "-P", __file__, system, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


class _Platform(str):
    """Is "linux", except to rayfleet."""

    pretended = "linux"
    __hash__ = str.__hash__

    def __eq__(self, other):
        return self._as_seen() == other

    def __ne__(self, other):
        return self._as_seen() != other

    def _as_seen(self):
        is_ours = sys._getframe(2).f_globals.get("__name__", "").startswith("rayfleet")
        return self.pretended if is_ours else "linux"


def _hide(lacks):
    for owner, names in lacks.items():
        for name in names.split():
            if owner is None:
                sys.modules[name] = None  # so that an import fails
            else:
                vars(owner).pop(name, None)


def _pair_over_loopback():
    """As `socket.socketpair` is on Windows."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        one = socket.create_connection(listener.getsockname())
        return one, listener.accept()[0]


def _become(name):
    # These look once at what the system has, and then work with what they found.
    import asyncio  # noqa: F401
    import threading  # noqa: F401

    import psutil  # noqa: F401

    system, _, with_ray = name.partition("+")
    if with_ray:
        import ray  # noqa: F401  # its build is for Linux
    else:
        _hide({None: "ray"})
    _hide(_NOT_ON_MACOS)
    selectors.DefaultSelector = selectors.SelectSelector
    if system == "win32":
        _hide(_NOR_ON_WINDOWS)
        os.environ["NUMPY_MADVISE_HUGEPAGE"] = "0"  # or NumPy asks `uname`
        os.O_BINARY = 0
        socket.socketpair = _pair_over_loopback
        subprocess.CREATE_NO_WINDOW = subprocess.CREATE_NEW_PROCESS_GROUP = 0
    _Platform.pretended = system
    sys.platform = _Platform("linux")


if __name__ == "__main__":
    _become(sys.argv[1])
    if sys.argv[2] == "-m":
        sys.argv = sys.argv[3:]
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        sys.argv = sys.argv[2:]
        runpy.run_path(sys.argv[0], run_name="__main__")
