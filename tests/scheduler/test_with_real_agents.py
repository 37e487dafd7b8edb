"""The scheduler with real agents and processes, and no Ray."""

import os
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import rayfleet
from rayfleet.protocol.catalog import NoticeSource
from rigs.catalog import HEAD, worker_type
from rigs.fleet import InProcessFleet, free_port
from rigs.waiting import until

pytestmark = pytest.mark.slow
CHECKPOINTS = """
cd "$RAYFLEET_OUTPUT_DIR"
if [ -e checkpoint ]; then echo "resumed from $(cat checkpoint)"; exit 0; fi
trap 'echo step-7 > checkpoint; exit 0' TERM
echo training
while :; do sleep 0.05; done
"""


class Metadata(BaseHTTPRequestHandler):
    """GCE's, which gives its notice to one machine."""

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.notices.pop() if self.server.notices else b"FALSE")

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("cause", ["reclaimed", "drained"])
def test_an_action_checkpoints_on_a_notice_or_a_drain_and_resumes_on_another_node(tmp_path, cause):
    with ThreadingHTTPServer(("127.0.0.1", 0), Metadata) as metadata:
        metadata.notices = []
        threading.Thread(target=metadata.serve_forever, args=[0.05], daemon=True).start()
        source = NoticeSource("gcp", f"http://127.0.0.1:{metadata.server_port}")
        types = [HEAD, worker_type("spot", [16], spot=True, notice=source)]
        with InProcessFleet(tmp_path, types) as rig, rayfleet.connect(rig.url, token=rig.token) as fleet:
            action = fleet.submit(CHECKPOINTS, gpu_memory="4GiB")
            until(lambda: list(action.logs()) == ["training"], "its start")
            if cause == "drained":
                fleet.operate_node("drain", action.wait(60, until="running").node)
            else:
                metadata.notices.append(b"TRUE")
            result = action.wait(60)
            first, second = result.view["attempts"]
            assert (result.state, cause in first["reason"], first["node"] != second["node"]) == (
                "succeeded",
                True,
                True,
            )
            assert list(action.logs(attempt=2)) == ["resumed from step-7"]
        metadata.shutdown()


def test_a_group_finds_its_first_member_at_the_address_that_it_is_given(tmp_path):
    meet = """
import os, socket, time
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    print(socket.create_server(address).accept()[0].recv(100).decode())
else:
    while (peer := socket.socket()).connect_ex(address):
        time.sleep(0.05)
    peer.sendall(f"rank {os.environ['RANK']} of {os.environ['WORLD_SIZE']}".encode())
"""
    with InProcessFleet(tmp_path) as rig, rayfleet.connect(rig.url, token=rig.token) as fleet:
        members = fleet.submit_many([{"command": ["python3", "-c", meet], "gpus": 1, "group": "ddp"}] * 2)
        assert [result.state for result in fleet.wait(members, 60)] == ["succeeded"] * 2
        assert list(members[0].logs()) == ["rank 1 of 2"]


RING = """
import os, signal, socket, sys, time

if os.environ["RAYFLEET_ATTEMPT"] == "2":
    sys.exit()
if os.environ["RANK"] == "0":
    link, _ = socket.create_server(("127.0.0.1", int(sys.argv[1]))).accept()

    def leave_then_save(*_):
        link.close()
        time.sleep(0.5)
        sys.exit(143)

    signal.signal(signal.SIGTERM, leave_then_save)
    print("joined", os.getppid(), flush=True)
    time.sleep(600)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
while (link := socket.socket()).connect_ex(("127.0.0.1", int(sys.argv[1]))):
    time.sleep(0.05)
print("joined", flush=True)
link.recv(1)
sys.exit("its peer has gone")
"""


@pytest.mark.parametrize("cause", ["node_drained", "attempt_lost", "node_lost"])
def test_a_group_whose_peer_exits_for_a_lost_member_starts_again(tmp_path, cause):
    types = [HEAD, worker_type("gpu", [16], max_workers=3)]
    member = {"command": [sys.executable, "-c", RING, str(free_port())], "gpus": 1, "group": "ring"}
    with InProcessFleet(tmp_path, types) as rig:
        ids = rig.call(rig.scheduler.submit, [member, member])

        def log_of(id):
            with rayfleet.connect(rig.url, token=rig.token) as fleet:
                return "".join(fleet.action(id).logs())

        def views():
            return [rig.call(rig.scheduler.action, id) for id in ids]

        until(lambda: all("joined" in log_of(id) for id in ids))
        node = views()[0]["node"]
        if cause == "node_drained":
            rig.call(rig.scheduler.operate_node, "drain", node)
        elif cause == "attempt_lost":
            supervisor = int(log_of(ids[0]).split()[1])
            os.kill(supervisor, signal.SIGKILL)
        else:
            rig.lose_node(node)
        until(lambda: all(view["ended_at"] for view in views()))

        assert [(view["state"], view["attempt"]) for view in views()] == [("succeeded", 2)] * 2
        assert [view["attempts"][0]["reason_code"] for view in views()] == [cause, "group_restarted"]
