"""What an attempt runs."""

from rayfleet_actors.agent.launchers.launcher import Job


def command_of(job: Job) -> str | list[str] | None:
    """Give a line for the shell, a program's arguments, or None for the image's own command."""
    return job.launch.spec.command
