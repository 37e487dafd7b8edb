import signal
import subprocess
import sys
from contextlib import contextmanager

AGENT = """
import sys
from pathlib import Path
from rayfleet_actors.agent.predecessor import end_predecessor
end_predecessor(Path(sys.argv[1]))
print("in charge", flush=True)
sys.stdin.read()
"""


@contextmanager
def agent(state):
    command = [sys.executable, "-c", AGENT, state]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"in charge\n"
            yield process
        finally:
            process.kill()


def test_a_new_agent_kills_a_frozen_one_and_no_other_nodes(tmp_path):
    other_node = tmp_path / "other"
    other_node.mkdir()
    with agent(tmp_path) as frozen, agent(other_node) as neighbour:
        frozen.send_signal(signal.SIGSTOP)

        with agent(tmp_path):
            assert frozen.wait(30) == -signal.SIGKILL
            assert neighbour.poll() is None


def test_a_process_that_has_the_number_of_a_dead_agent_is_left_alone(tmp_path):
    with agent(tmp_path / "missing") as stranger:
        (tmp_path / "agent.lock").write_text(str(stranger.pid))

        with agent(tmp_path):
            assert stranger.poll() is None
