"""The error that both tables of transitions raise."""


class IllegalTransition(RuntimeError):
    """A bug in the scheduler. Its transaction is rolled back, so the store never sees the change."""

    def __init__(self, subject: str, state: str | None, trigger: str) -> None:
        super().__init__(f"{trigger!r} cannot happen to {subject} while it is {state or 'new'}")
