"""The fine-tuning example, with the real Trainer. scripts/kill-fine-tune does this twenty times over."""

from rigs.fine_tune import FineTune

# The first attempt cannot end before it is killed, however quick the machine is.
STEPS = "$((RAYFLEET_ATTEMPT == 1 ? 100000 : 25))"
SAVE_STEPS = 20


def test_a_stock_trainer_resumes_from_its_last_saved_checkpoint_after_a_kill(shared_cluster, tmp_path):
    with FineTune(shared_cluster, STEPS, SAVE_STEPS) as run:
        run.await_checkpoint()
        kill = run.kill_node()
        run.fetch_model(tmp_path)

        assert run.started_from(2) == kill.saved
        assert kill.saved.startswith("checkpoints/checkpoint-")
        assert "finished at step" in run.log(2)
        assert run.view()["attempts"][0]["lost"]["seconds"] > 0
    assert (tmp_path / "model" / "model.safetensors").stat().st_size > 300 * 10**6
    assert not (tmp_path / "checkpoints").exists()
