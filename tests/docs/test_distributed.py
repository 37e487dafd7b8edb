"""examples/distributed, with the real torchrun and gloo."""

import pytest

from rigs.fine_tune import RIG
from rigs.manual import example_fleet
from rigs.needs import need
from rigs.pages import ROOT

pytestmark = pytest.mark.slow
_VARIABLES = ("GLOO_SOCKET_IFNAME=lo", "OMP_NUM_THREADS=1")


def test_two_ranks_train_one_model_under_torchrun(tmp_path):
    need((RIG / "complete").exists(), "run scripts/install-frameworks-rig")
    flags = [word for variable in _VARIABLES for word in ("--env", variable)]
    example = (ROOT / "examples" / "distributed" / "action.yaml").read_text()
    # The rig has PyTorch already.
    file = tmp_path / "action.yaml"
    file.write_text(example.replace("requirements: [torch]\n", ""))
    (tmp_path / "fleet").mkdir()

    with example_fleet(tmp_path / "fleet") as terminal:
        path = {"PATH": f"{RIG / 'bin'}:{terminal.env['PATH']}"}  # a local node runs with its submitter's
        code = ("--code", ROOT / "examples" / "distributed")
        lines = terminal.rayfleet("run", "-f", file, *code, *flags, env=path).stdout.splitlines()
        terminal.rayfleet("get", "distributed", tmp_path / "out")

    for rank in range(2):
        assert f"[rank {rank}] process {rank} of 2 starts after step 0" in lines
        assert f"[rank {rank}] y = 3.00 x + 1.00" in lines
    assert (tmp_path / "out" / "checkpoint.pt").exists()
