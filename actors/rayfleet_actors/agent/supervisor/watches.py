"""What the agent has heard from the supervisor of one attempt, and what it has asked about it."""

import asyncio
import itertools
from collections.abc import Callable

from rayfleet_actors.agent.supervisor.protocol import Message


class Watch:
    def __init__(self, on_log: Callable[[int], None], env: dict[str, str] | None = None) -> None:
        self.on_log = on_log
        self.env = env
        self.started_at: float | None = None
        self.exit: Message | None = None  # still None when `over` if the supervisor has died
        self.refusal: str | None = None
        self.answered = asyncio.Event()
        self.over = asyncio.Event()
        self.more = asyncio.Event()  # set by its next output or by its end, and then replaced
        self._questions: dict[int, asyncio.Future[Message | None]] = {}
        self._numbers = itertools.count()

    def end(self, facts: Message | None) -> None:
        self.exit = facts
        self.answered.set()
        self.over.set()
        self.more.set()
        for number in list(self._questions):
            self.take_answer(number, None)

    def take_output(self, log_size: int) -> None:
        self.on_log(log_size)
        self.more.set()
        self.more = asyncio.Event()

    def new_question(self) -> tuple[int, "asyncio.Future[Message | None]"]:
        """Give a question's number, and its answer. That is None if the attempt ends first."""
        number = next(self._numbers)
        self._questions[number] = asyncio.get_running_loop().create_future()
        return number, self._questions[number]

    def take_answer(self, number: int, answer: Message | None) -> None:
        asked = self._questions.pop(number, None)
        if asked and not asked.cancelled():
            asked.set_result(answer)
