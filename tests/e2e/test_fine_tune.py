"""The fine-tuning example, with the real Trainer. scripts/kill-fine-tune does this twenty times over."""

from rigs.fine_tune import SAVE_STEPS, FineTune


def test_a_stock_trainer_resumes_from_its_last_saved_checkpoint_after_a_kill(shared_cluster, tmp_path):
    with FineTune(shared_cluster, kills=1) as run:
        run.await_checkpoint()
        kill = run.kill_node()
        run.fetch_model(tmp_path)

        assert run.started_from(2) == kill.saved
        assert kill.saved == f"checkpoints/checkpoint-{run.last_step() - SAVE_STEPS}"
        assert run.view()["attempts"][0]["lost"]["seconds"] > 0
    assert (tmp_path / "model" / "model.safetensors").stat().st_size > 300 * 10**6
    assert not (tmp_path / "checkpoints").exists()
