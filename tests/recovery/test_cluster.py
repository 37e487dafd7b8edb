"""A real head on the local cloud is destroyed with its disk, and `rayfleet up` brings it back."""

import shutil

import pytest

import rayfleet
from rayfleet.errors import Unauthorized
from rigs.cluster import example, local_cluster
from rigs.sdk import once_there
from rigs.waiting import until

pytestmark = pytest.mark.cluster


def destroy(head):
    head.kill()
    for folder in (head.state.parent, head.logs.parents[2]):
        shutil.rmtree(folder)


def start_on_a_worker_of_its_own(fleet, name, folder):
    command = f"echo {name} | tee -a {folder / 'runs'}; {once_there(folder / 'go', 'echo after')}"
    action = fleet.submit(command, gpu_memory="10GiB")
    assert action.wait(180, until="running").state == "running"
    return action.id


def test_a_head_destroyed_with_its_disk_comes_back_under_running_actions(s3_bucket, tmp_path):
    config = example("phoenix", fleet={"storage": s3_bucket.setting})
    with local_cluster(config) as cluster:
        with rayfleet.connect(cluster.file) as fleet:
            fleet.set_secret("KEY", "hunter2")
            valid, revoked = (fleet.create_token(user)["token"] for user in ("ann", "bob"))
            known = start_on_a_worker_of_its_own(fleet, "known", tmp_path)
            fleet.revoke_token("bob")
            with s3_bucket.cut_off():
                unheard = start_on_a_worker_of_its_own(fleet, "unheard", tmp_path)
                destroy(cluster.head)
        workers = {worker.id for worker in cluster.workers()}

        said = cluster.rayfleet("up", cluster.file)

        assert "Restored the head from its copy" in said.stdout + said.stderr
        url = f"http://127.0.0.1:{cluster.connection.api_port}"
        with pytest.raises(Unauthorized):
            rayfleet.connect(url, token=revoked).nodes()
        with rayfleet.connect(url, token=valid) as fleet:
            until(lambda: {known, unheard} <= {each.id for each in fleet.actions()}, "the takeover", 180, 0.5)
            later = fleet.submit('test "$KEY" = hunter2', gpu_memory="1GiB", secrets=["KEY"])
            assert later.wait(180).state == "succeeded"
            assert {worker.id for worker in cluster.workers()} == workers

            (tmp_path / "go").touch()
            for id, name in ((known, "known"), (unheard, "unheard")):
                action = fleet.action(id)
                assert (action.wait(60).state, action.view["attempt"]) == ("succeeded", 1)
                assert list(action.logs()) == [name, "after"]
        assert (tmp_path / "runs").read_text().split() == ["known", "unheard"]
