"""What a supervisor and an agent say to each other, as one JSON object a line.

A supervisor outlives upgrades, so either side may be of another release. It begins with a greeting, and the
agent sends only the orders named there. An order has `do` and the attempt's `name`. News has that `name`, and
any of `started_at`, `pid`, `log_size`, `exit` and `refused`. Each side ignores keys that it does not know.
An order with a `question` gets news that `answers` that number.

An order never changes its meaning: what an older supervisor would get wrong needs an order of a new name.
Raise PROTOCOL with any change for which running supervisors should be replaced.
"""

from typing import Any, NamedTuple

Message = dict[str, Any]

# 1 was the first release's, which declares nothing and crashes on an unknown order.
# 2 tells all of an attempt's processes at once, and waits for ever for one that survives KILL.
# 3 has no terminals.
PROTOCOL = 4
ORDERS = ("spawn", "attach", "end")  # an agent cannot work without these
PING = "ping"  # answered with news of no attempt
# Only an attempt with `tty` needs these. The first two are `spawn` and `attach`, with a terminal.
SPAWN_ON_TERMINAL = "spawn_on_terminal"
ATTACH_TO_TERMINAL = "attach_to_terminal"
READ_TERMINAL = "read_terminal"
WRITE_TERMINAL = "write_terminal"
RESIZE_TERMINAL = "resize_terminal"
KILL_PATIENCE = 120.0  # a process that has much memory pinned can take a minute to die
_FIRST_RELEASE_ORDERS = ("spawn", "attach", "end")


class Greeting(NamedTuple):
    pid: int
    live: dict[str, Message]  # by attempt, its `pid` and `env`
    protocol: int = PROTOCOL
    abilities: tuple[str, ...] = (*ORDERS, PING)

    @classmethod
    def from_message(cls, message: Message) -> "Greeting":
        abilities = tuple(message.get("abilities", _FIRST_RELEASE_ORDERS))
        return cls(message["pid"], message["live"], message.get("protocol", 1), abilities)

    def to_message(self) -> Message:
        return {"format": 1, **self._asdict()}  # an agent of the first release insists on this format

    @property
    def missing(self) -> list[str]:
        """The orders that this release's agent needs, and that this supervisor has not declared."""
        return [order for order in ORDERS if order not in self.abilities]

    @property
    def outdated(self) -> bool:
        return self.protocol < PROTOCOL or bool(self.missing)
