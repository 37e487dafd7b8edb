import json

import pytest

from rayfleet.formats import connection
from rayfleet_provider.setup.lifecycle import THIS_MACHINE
from rigs.cluster import Terminal, is_listening, temporary_home
from rigs.laptop import SAVES_ON_TERM
from rigs.nvml import FakeCard, FakeNvml
from rigs.waiting import until

pytestmark = pytest.mark.cluster


def test_up_with_no_file_uses_this_machines_cards_and_its_history_outlasts_it(tmp_path):
    nvml = FakeNvml(tmp_path, [FakeCard(16384), FakeCard(24576, "NVIDIA A10G")])
    with temporary_home() as home:
        rayfleet = Terminal(home).rayfleet
        try:
            rayfleet("up", "-y", env=nvml.environment)
            seen = rayfleet("run", "--gpu-memory", "20GiB", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout
            (node,) = json.loads(rayfleet("nodes", "--json").stdout)
            cards = [(card["uuid"], card["simulated"]) for card in node["gpus"]]
            assert cards == [(card.uuid, False) for card in nvml.cards]
            assert seen == f"{nvml.cards[1].uuid}\n"
            gateway_port = connection.by_name(THIS_MACHINE).gateway_port
            assert not is_listening(gateway_port), "the gateway starts with the first service"
            rayfleet("submit", "--id", "train", "--command", SAVES_ON_TERM)
            until(lambda: "ready" in rayfleet("logs", "train").stdout, timeout=120)
            rayfleet("down", "-y")
            rayfleet("get", "train", tmp_path / "results")
            assert (tmp_path / "results/model").read_text() == "saved 1\n"

            started = rayfleet("up", "-y", env=FakeNvml(tmp_path, []).environment)
            assert "Restoring the backup of" in started.stderr
            assert rayfleet("run", "--", "echo", "no card").stdout == "no card\n"
            refused = rayfleet("submit", "--gpu-memory", "1GiB", "--", "true", check=False)
            assert (refused.returncode, "card" in refused.stderr) == (2, True)
            history = json.loads(rayfleet("ps", "-a", "--json").stdout)
            assert [view["state"] for view in history] == ["succeeded", "stopped", "succeeded"]
        finally:
            rayfleet("down", "-y", "--force", check=False)
