"""Makes a command one of an attempt's processes, though the agent starts it."""

import errno
import sys

from rayfleet_actors.agent.supervisor.family import TAG_LIMIT

_JOIN_ATTEMPT = f"""
import os, resource, signal, sys
tag, cgroup, *command = sys.argv[1:]
resource.setrlimit({TAG_LIMIT}, (int(tag), resource.getrlimit({TAG_LIMIT})[1]))
if cgroup:
    with open(cgroup + "/cgroup.procs", "w") as members:
        members.write("0")
signal.pthread_sigmask(signal.SIG_SETMASK, ())
for number in signal.valid_signals() - {{signal.SIGKILL, signal.SIGSTOP}}:
    signal.signal(number, signal.SIG_DFL)
if os.isatty(0):
    os.close(os.open(os.ttyname(0), os.O_RDWR))  # a session's leader comes to control what it opens
try:
    os.execvp(command[0], command)
except OSError as error:
    print(f"{{command[0]}}: {{error.strerror}}", file=sys.stderr)
    sys.exit(127 if error.errno == {errno.ENOENT} else 126)
"""


def joining(command: list[str], tag: int | None, cgroup: str) -> list[str]:
    """Wrap a command so that it first takes an attempt's tag, and enters its cgroup if it has one."""
    return [sys.executable, "-I", "-S", "-c", _JOIN_ATTEMPT, str(tag), cgroup, *command]
