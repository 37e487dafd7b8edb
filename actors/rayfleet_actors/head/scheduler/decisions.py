"""The log of what the scheduler has decided, for operators."""

import logging

_LONGEST_LINE = 1000

logger = logging.getLogger(__name__)


class Decisions:
    """The lines of one transaction. They wait here, so that one which is rolled back logs nothing."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    @property
    def wanted(self) -> bool:
        """Whether anyone reads the log. Ask this before making a line that is costly or frequent."""
        return logger.isEnabledFor(logging.INFO)

    def note(self, line: str) -> None:
        self._lines.append(line)

    def publish(self) -> None:
        for line in self._lines:
            logger.info("%s", _one_line(line))
        self._lines.clear()


def _one_line(text: str) -> str:
    """Escape line breaks and terminal codes, as a reason may quote whatever a user's program wrote."""
    text = text[:_LONGEST_LINE]
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
