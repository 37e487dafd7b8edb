"""The scheduler with real agents and processes, and no Ray."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import rayfleet
from rayfleet.protocol.catalog import NoticeSource
from rigs.catalog import HEAD, worker_type
from rigs.fleet import InProcessFleet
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
