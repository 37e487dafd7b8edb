"""Where an operator finds what the scheduler decided."""

import re
import subprocess
import sys

from rayfleet_actors.head.log_file import LOG_FILE

PROGRAM = """
import logging, pathlib, sys
from rayfleet_actors.head.log_file import keep_log

keep_log(pathlib.Path(sys.argv[1]))
logger = logging.getLogger("rayfleet_actors.head.scheduler")
logger.debug("a detail")
logger.info("Placed %s", "caf\\u00e9 \\udcff")
logger.warning("A node is silent")
logging.getLogger("httpx").info("a library's chatter")
"""


def run_a_scheduler(state):
    command = [sys.executable, "-c", PROGRAM, state]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr


def test_decisions_are_kept_across_restarts_and_only_warnings_reach_stderr(tmp_path):
    run_a_scheduler(tmp_path)
    stderr = run_a_scheduler(tmp_path)

    lines = (tmp_path / LOG_FILE).read_text(encoding="utf-8").splitlines()
    said = [re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ (.*)", line)[1] for line in lines]
    assert said == ["INFO Placed café \\udcff", "WARNING A node is silent"] * 2
    assert [line.split(": ")[-1] for line in stderr.splitlines()] == ["A node is silent"]
