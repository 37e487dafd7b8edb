"""What the process launcher and the Docker launcher have in common."""

import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

from rayfleet.protocol.terminals import Size, Terminal
from rayfleet.storage.manifests import Manifest
from rayfleet_actors.agent.launchers.own_terminal import OwnTerminal
from rayfleet_actors.agent.supervisor.clocks import Stamp
from rayfleet_actors.agent.tracker import Container
from rayfleet_actors.agent.workspace.workspaces import Workspace
from rayfleet_actors.protocol.messages import Launch, Outcome, StreamData


class Binding(NamedTuple):
    port: int  # as the action sees it
    host_port: int
    address: str  # on which the node listens
    protocol: str = "tcp"


class Mount(NamedTuple):
    """A file or folder of the node that the fleet itself shows to a container."""

    source: str
    target: str
    read_only: bool = True


@dataclass
class Job:
    """One attempt, as a launcher sees it."""

    name: str
    launch: Launch  # without its secrets, once the agent has restarted
    workspace: Workspace
    on_log: Callable[[int], None]  # the log has grown to this size
    say: Callable[[str], None]  # what the start is waiting for
    notice: Callable[[str], None]
    ports: list[Binding] = field(default_factory=list)
    mounts: list[Mount] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    facts: dict[str, Any] = field(default_factory=dict)  # the launcher's own, kept in the record
    restored: Manifest | None = field(default=None, repr=False)  # the snapshot that this agent put in place

    @property
    def working_folder(self) -> str | None:
        """The folder on the node that has its inputs, and in which its `outputs` are matched.

        It is None where the action runs in a folder that is not the node's own.
        """
        inside = self.facts.get("working_folder")
        return None if inside is None else os.path.normpath(f"{self.workspace.work}/{inside}")

    @property
    def working_folder_inside(self) -> str | None:
        """The same folder as the attempt sees it."""
        return self.facts["workdir"] if self.owns_working_folder else None

    @property
    def links_stay_within(self) -> str | None:
        """The folder beyond which a container's links mean nothing on the node."""
        return self.workspace.work if self.launch.spec.image else None

    @property
    def owns_working_folder(self) -> bool:
        return "working_folder" in self.facts

    @property
    def input_contents(self) -> dict[str, str]:
        """Where the node has cached each of its inputs, by name."""
        return {name: loan["content"] for name, loan in self.facts.get("inputs", {}).items()}

    @property
    def places(self) -> list[str]:
        """The absolute paths at which the action's folders have been, this attempt's first."""
        return list(self.facts.get("places", ()))

    @property
    def known_as(self) -> str:
        """The name in its token and its label, which a restarted container keeps from its first attempt."""
        return str(self.facts.get("made_for", self.name))

    @property
    def secret_values(self) -> list[str]:
        known = self.env | self.launch.secrets  # a later agent finds them in the environment
        return [known[name] for name in self.facts["secrets"] if name in known]


@dataclass(frozen=True)
class Exit:
    code: int | None
    outcome: Outcome = "exited"
    reason: str | None = None
    at: float | None = None
    stamp: Stamp | None = None  # of the same moment
    wanted_mib: int | None = None  # on one card, if it failed as its hard limit refused it that


class Stream(Protocol):
    """A command beside an attempt, or a connection to it."""

    async def write(self, data: bytes) -> None:
        """Send input. Empty data ends it."""

    async def read(self) -> StreamData:
        """Wait for output or for the end. Cancelling this loses nothing."""

    async def close(self) -> None: ...


@runtime_checkable
class Command(Stream, Protocol):
    """A command beside an attempt. On a terminal, all output is `out`, and closing hangs it up."""

    async def resize(self, size: Size) -> None:
        """Change the size of its terminal, if it has one."""


class Running(Protocol):
    started_at: float | None  # None if it failed to start, which `wait` then explains
    tag: int | None  # which its processes bear, unless it is a container
    container: Container | None

    @property
    def terminal(self) -> OwnTerminal | None:
        """Its command's terminal, if it has `tty`."""

    async def wait(self) -> Exit:
        """Return once all that the attempt started is gone, and its log is whole.

        What survives KILL is waited for only so long, and is then noted as the node's fault.
        """

    def end(self, grace: float) -> None:
        """Send TERM, to the program first, and KILL after the grace."""

    async def exec(
        self, command: list[str], terminal: Terminal | None = None, env: Mapping[str, str] | None = None
    ) -> Command:
        """Start a command that is measured, limited and ended with the attempt.

        `env` lies over the attempt's variables. A terminal is the command's controlling one.
        """

    async def reopen(self) -> "Running":
        """Give an idle stand-in for an attempt that has ended, with its files, variables and limits.

        It finds one that an earlier agent has opened. Raises a FleetError if there can be none.
        """

    async def address(self, port: int) -> tuple[str, int]:
        """Return the address at which this node reaches one of the attempt's ports."""


ImageHas = Callable[[str], Awaitable[bool]]  # whether an attempt's image has a file at this path


class Limits(Protocol):
    """What holds attempts to their slices."""

    async def prepare(self, job: Job, under: Mapping[str, str], image_has: ImageHas | None = None) -> None:
        """Add to the attempt's variables and mounts. The other two describe its image, if it has one."""


class Launcher(Protocol):
    async def choose_working_folder(self, job: Job) -> None:
        """Settle where the attempt works, once its code is there. This may pull, and may be cancelled."""

    async def prepare(self, job: Job) -> None:
        """Do the rest of what may take long. This may be cancelled, and leaves nothing running."""

    async def start(self, job: Job, record: dict[str, Any]) -> Running:
        """Write the attempt's record, and only then run it."""

    async def find(self, job: Job, started_at: float | None) -> Running:
        """Find what an earlier agent started, whether or not it has ended since."""


class Leftover(NamedTuple):
    """Something that ended attempts have left on a disk, and that may be removed."""

    used_at: float
    disk: str  # a path on it
    remove: Callable[[], Awaitable[None]]
    expired: bool = False  # goes even while there is room
