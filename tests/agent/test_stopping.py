"""A stop reaches the program first, whatever wraps it, and leaves it its workers and its pipes."""

import os
import random
import sys

import pytest

from rayfleet_actors.agent.supervisor.processes import Process
from rayfleet_actors.agent.supervisor.stopping import Stop
from rigs.agent import Node, pids_of, unique_sleep
from rigs.fine_tune import RIG
from rigs.images import image
from rigs.needs import need
from rigs.waiting import until

# It saves only if its workers still answer and its output is still read, a while after one TERM.
TRAIN = """
import os, signal, sys, time
def main():
    told = []
    signal.signal(signal.SIGTERM, lambda *_: told.append(True))
    ask, close = workers(*sys.argv[1:])
    before = ask()
    print("ready")
    while not told:
        time.sleep(0.02)
    time.sleep(0.3)
    assert ask() == before and len(told) == 1
    print("saving")
    open(os.environ["RAYFLEET_OUTPUT_DIR"] + "/checkpoint", "w").write("whole")
    close()
def serve():
    signal.signal(signal.SIGTERM, lambda *_: os._exit(1))  # as PyTorch's do
def workers(kind="child", method=None):
    if kind == "child":
        import subprocess
        child = subprocess.Popen(["sh", "-c", "trap exit TERM; read line"], stdin=subprocess.PIPE)
        return child.poll, lambda: None
    import concurrent.futures, multiprocessing
    context = multiprocessing.get_context(method)
    if kind == "pool":
        pool = context.Pool(1, serve)
        return lambda: pool.apply(os.getpid), pool.close
    executor = concurrent.futures.ProcessPoolExecutor(1, context, serve)
    return lambda: executor.submit(os.getpid).result(), executor.shutdown
if __name__ == "__main__":
    main()
"""
RUN = "python -S train.py"
NEXT = "echo went on"
CODE = {
    "train.py": TRAIN,
    "run.sh": f"#!/bin/bash\n{RUN}\n{NEXT}\n",
    "launch.py": f"import os, subprocess; subprocess.run({RUN.split()}); os.system({NEXT!r})",
    "relay.py": "from subprocess import PIPE, Popen\n"
    f"for line in Popen({RUN.split()}, stdout=PIPE).stdout: print(line)",
    "elastic.py": "import os, signal, subprocess, sys\n"
    "signal.signal(signal.SIGTERM, lambda *_: os.killpg(child.pid, signal.SIGTERM))\n"
    "child = subprocess.Popen([sys.executable, '-S', sys.argv[-1]], start_new_session=True); child.wait()",
}
SHELLS = [
    f"{RUN}; {NEXT}",
    f"{RUN} && {NEXT}",
    f"for round in 1 2; do {RUN}; {NEXT}; done",
    f"sh -c 'sh -c \"{RUN}; {NEXT}\"; {NEXT}'; {NEXT}",
    f"({RUN}; {NEXT}) 2>&1 | tee log",
    f"sleep 600 & {RUN} & wait",
    f"trap 'kill $!; wait' TERM; {RUN} & wait",
    f"trap 'kill 0' TERM; {RUN} & wait",
]
LAUNCHERS = [
    RUN.split(),
    ["./run.sh"],
    ["bash", "-c", f"trap '[ -e $RAYFLEET_OUTPUT_DIR/checkpoint ] || {NEXT}' EXIT; {RUN}; {NEXT}"],
    ["bash", "-c", f"exec > >(tee log); {RUN}; {NEXT}"],
    f"env A=1 nice {RUN}".split(),
    ["timeout", "1h", "./run.sh"],
    f"echo train.py | xargs python -S; {NEXT}",
    ["python", "-S", "launch.py"],
    ["python", "-S", "relay.py"],
    ["python", "-S", "elastic.py", "--ranks", "1", "train.py"],
]
POOLS = [
    f"{RUN} {kind} {method}; {NEXT}"
    for kind in ("pool", "executor")
    for method in ("fork", "spawn", "forkserver")
]
OF_THIS_PYTHON = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}


def stop_all(node, commands, **fields):
    """Stop each once it is ready, and give those that did not save, or that went on afterwards."""
    keys = [node.launch(command, **fields) for command in commands]
    for key in keys:
        node.printed(key, "ready")
    node.apply(stop=keys)
    wrong = {}
    for command, key in zip(commands, keys, strict=True):
        status = node.ended(key)
        has_saved = key.action in node.head.snapshots and "checkpoint" in node.head.files_of(key.action)
        log = node.log(key)
        if not has_saved or "saving" not in log or "went on" in log or status.exit_code == 137:
            wrong[str(command)] = (status.exit_code, log)
    return wrong


@pytest.mark.parametrize("commands", [SHELLS, LAUNCHERS, POOLS], ids=["shells", "launchers", "pools"])
def test_a_program_saves_with_its_workers_alive_and_its_wrapper_does_not_go_on(node, commands):
    assert stop_all(node, commands, code=node.head.upload(CODE), env=OF_THIS_PYTHON) == {}


def test_a_timeout_lets_the_program_of_a_script_save_and_the_script_ends_there(node):
    script = f"trap 'echo cleaned up' EXIT\nsh -c \"$PROGRAM\" | cat\n{NEXT}"
    program = "trap 'sleep 0.1; echo saved; exit' TERM; sleep 600"

    status = node.run(script=script, env={"PROGRAM": program}, timeout=1)

    assert status.outcome == "timeout"
    assert node.log(status.key).replace("Terminated\n", "") == "saved\ncleaned up\n"


def test_what_reads_a_programs_output_gets_all_of_it(either):
    program = "trap 'sleep 0.2; echo last words; kill $!; exit' TERM; echo ready >&2; sleep 600 & wait"
    reader = "trap 'exit 1' TERM; cat > $RAYFLEET_OUTPUT_DIR/log"  # like gzip, it handles TERM
    key = either.launch('sh -c "$PROGRAM" | sh -c "$READER"', env={"PROGRAM": program, "READER": reader})
    either.printed(key, "ready")

    either.stop(key)

    assert either.head.files_of(key.action) == {"log": b"last words\n"}


def test_a_trap_that_sends_another_signal_finds_its_background_job_alive(either):
    sleep = unique_sleep()
    job = f"trap 'echo saved; exit' USR1; {sleep} & wait"
    key = either.launch("trap 'kill -USR1 $!; wait' TERM; sh -c \"$JOB\" & wait", env={"JOB": job})
    until(lambda: pids_of(sleep))

    either.stop(key)

    assert "saved" in either.log(key) and not pids_of(sleep)


# The same program for an image that has only a shell.
SHELL_TRAIN = """#!/bin/sh
sh -c 'sleep 600; true' &
worker=$!
trap 'sleep 0.3; grep -q sleeping /proc/$worker/status && echo saving | tee $RAYFLEET_OUTPUT_DIR/checkpoint
exit' TERM
echo ready
wait
"""


@pytest.mark.slow
@pytest.mark.parametrize("user", ["0", "1000"])
def test_the_same_holds_in_a_container_whose_first_process_must_outlive_the_program(tmp_path, user):
    files = {"/bin/train": SHELL_TRAIN, "/bin/run": f"#!/bin/sh\ntrain | tee /tmp/log\n{NEXT}\n"}
    commands = [["train"], ["run"], f"run; {NEXT}", "sleep 600 & train"]
    with image(files=files, changes=[f"USER {user}"]) as name, Node(tmp_path / "node") as node:
        assert stop_all(node, commands, image=name) == {}


@pytest.mark.slow
def test_in_an_image_that_cannot_be_looked_into_the_command_itself_gets_term(tmp_path):
    command = ["ash", "-c", "trap 'exit 7' TERM; echo ready; sleep 600 & wait"]
    with image(files={"/bin/sh": "no program"}) as name, Node(tmp_path / "node") as node:
        key = node.launch(command, image=name)
        node.printed(key, "ready")

        assert node.stop(key).exit_code == 7


LOADS_DATA = """
import os, signal, sys, time, torch
told = []
if "handler" in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: told.append(True))
for step, batch in enumerate(torch.utils.data.DataLoader(range(10**6), num_workers=2)):
    if step == 2:
        print("ready")
    time.sleep(0.3 if told else 0.05)
    if told:
        print("saving")
        torch.save({"step": step}, os.environ["RAYFLEET_OUTPUT_DIR"] + "/checkpoint")
        break
"""


@pytest.mark.slow
def test_pytorch_saves_with_its_loader_alive_under_torchrun_too(node):
    need((RIG / "complete").exists(), "scripts/install-rigs")
    fields = {"code": node.head.upload({"train.py": LOADS_DATA}), "env": {"PATH": f"{RIG}/bin:/bin"}}
    torchrun = "torchrun --master-addr 127.0.0.1 --master-port 0 train.py handler"
    plain = node.launch("python train.py", **fields)

    assert stop_all(node, [f"python train.py handler | tee log; {NEXT}", torchrun], **fields) == {}

    node.printed(plain, "ready")
    assert (node.stop(plain).exit_code, node.log(plain)) == (143, "ready\n")


def random_family(chance):
    commands = [("sh", "-c", "x"), ("python", "train.py"), ("run", "-n", "2", "train.py"), ("tee",), ("",)]
    return {
        pid: Process(
            pid,
            parent=chance.randrange(1, pid),
            words=chance.choice(commands),
            handles_term=chance.random() < 0.5,
            ignores_interrupt=chance.random() < 0.3,
            input=chance.choice(["/dev/null", "pipe:[1]", "pipe:[2]"]),
            outputs=(chance.choice(["pipe:[0]", "pipe:[1]", "pipe:[2]"]),),
        )
        for pid in range(2, chance.randrange(3, 14))
    }


@pytest.mark.parametrize("seed", range(4))
def test_in_any_family_that_obeys_each_process_is_told_exactly_once_and_none_stays_paused(seed):
    chance = random.Random(seed)
    for _ in range(300):
        alive = random_family(chance)
        stop = Stop()
        for now in range(100):
            if stop.is_waiting(alive, now):
                continue
            signals = stop.next_signals(alive.values())
            assert set(signals.pause) <= alive.keys()
            for pid in signals.tell:
                del alive[pid]
            if not alive:
                break
        assert not alive
