"""What an attempt runs."""

from rayfleet.specs.programs import bash_words
from rayfleet.specs.variables import expand_word
from rayfleet_actors.agent.launchers.launcher import Job


def command_of(job: Job) -> str | list[str] | None:
    """Give a line for the shell, a program's arguments, or None for the image's own command."""
    command = _own_command(job)
    if job.launch.spec.image or "wrapper" not in job.facts:
        return command
    return wrapped(job, ["/bin/sh", "-c", command] if isinstance(command, str) else command or [])


def wrapped(job: Job, arguments: list[str]) -> list[str]:
    """Put before a whole program what must run first: the start of its Ray."""
    return [*job.facts.get("wrapper", ()), *arguments]


def _own_command(job: Job) -> str | list[str] | None:
    spec = job.launch.spec
    if spec.script is None:
        return spec.command and expanded(spec.command, job)
    # A container ends with its first process, so bash must wait while its child uses the grace.
    return bash_words(f"trap exit TERM; {spec.script}" if spec.image else spec.script)


def expanded(command: str | list[str], job: Job) -> str | list[str]:
    """Expand the fleet's variables in the words of a list. A string is left to its shell."""
    if isinstance(command, str):
        return command
    return [expand_word(word, job.env) for word in command]
