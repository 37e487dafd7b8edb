"""Trains one model on two GPUs with Ray Train."""

import argparse
import os
import tempfile

import torch
from model import device, new_model, train_steps
from ray import train
from ray.train.torch import TorchConfig, TorchTrainer, prepare_model


def train_on_one_rank():
    model = prepare_model(new_model(), move_to_device=device())
    loss = train_steps(model, rate=0.1, steps=100)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if train.get_context().get_world_rank() == 0:
            torch.save(model.module.state_dict(), f"{folder}/model.pt")
            checkpoint = train.Checkpoint.from_directory(folder)
        train.report({"loss": loss}, checkpoint=checkpoint)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--storage", default=os.path.abspath("results"), help="a folder, or s3://bucket/prefix")
parser.add_argument("--backend", default="nccl", help="gloo, where cards are simulated")
arguments = parser.parse_args()

trainer = TorchTrainer(
    train_on_one_rank,
    scaling_config=train.ScalingConfig(num_workers=2, use_gpu=True),
    torch_config=TorchConfig(backend=arguments.backend),
    run_config=train.RunConfig(name="line", storage_path=arguments.storage),
)
with trainer.fit().checkpoint.as_directory() as folder:
    weights = torch.load(f"{folder}/model.pt", map_location="cpu")
print(f"It has learnt y = {weights['weight'].item():.1f}x + {weights['bias'].item():.1f}.")
