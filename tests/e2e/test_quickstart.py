import re
import sys
from pathlib import Path

import pytest

from rigs.cluster import Terminal, temporary_home

pytestmark = pytest.mark.cluster


def test_the_quickstart_shares_a_card_and_returns_its_nodes():
    with temporary_home() as home:
        terminal = Terminal(home, {"RAYFLEET_VENV": sys.prefix})
        output = terminal.run(Path(__file__).parents[2] / "scripts" / "quickstart").stdout
    cards = dict(re.findall(r"^(\S+) +succeeded .* MiB of (\S+)$", output, re.MULTILINE))
    assert cards["tune-a"] == cards["tune-b"] == cards["tune-c"] != cards["train"]
    assert len(re.findall(r"node .*: gone", output)) == len(re.findall(r"node .*: ready", output)) > 0
