"""The fine-tuning example, with the real Trainer. scripts/kill-fine-tune does this twenty times over."""

from rigs.fine_tune import FineTune

STEPS = 30
SAVE_STEPS = 20


def test_a_stock_trainer_whose_node_is_killed_resumes_from_its_last_saved_checkpoint(
    shared_cluster, tmp_path
):
    with FineTune(shared_cluster, STEPS, SAVE_STEPS) as run:
        run.await_checkpoint()
        kill = run.kill_node()
        run.fetch_model(tmp_path)

        assert run.started_from(2) == kill.saved == f"checkpoints/checkpoint-{SAVE_STEPS}"
        assert f"finished at step {STEPS}" in run.log(2)
        assert run.view()["attempts"][0]["lost"]["seconds"] > 0
    assert (tmp_path / "model" / "model.safetensors").stat().st_size > 300 * 10**6
    assert not (tmp_path / "checkpoints").exists()
