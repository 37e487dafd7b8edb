"""The command by which an action is known to be an executor's worker."""

PROGRAM_VARIABLE = "RAYFLEET_WORKER_PROGRAM"
RUN_PROGRAM = f'import os; exec(os.environ.pop("{PROGRAM_VARIABLE}"), dict(__name__="rayfleet_bootstrap"))'
