"""Fits a line with DistributedDataParallel. It runs under torchrun, with NCCL on cards and else with gloo."""

import argparse
import os
from pathlib import Path

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

CHECKPOINT = Path("checkpoint.pt")
SAVE_EVERY = 50


def resume(model: torch.nn.Module) -> int:
    """Load the checkpoint, and give the number of steps that are done. Only rank 0 has the file."""
    shared = [None]
    if distributed.get_rank() == 0 and CHECKPOINT.exists():
        shared = [torch.load(CHECKPOINT, map_location="cpu")]
    distributed.broadcast_object_list(shared)
    if shared[0] is None:
        return 0
    model.load_state_dict(shared[0]["model"])
    return shared[0]["step"]


def save(model: torch.nn.Module, step: int) -> None:
    draft = CHECKPOINT.with_suffix(".tmp")
    torch.save({"model": model.state_dict(), "step": step}, draft)
    draft.replace(CHECKPOINT)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = distributed.get_rank()

    line = torch.nn.Linear(1, 1).to(device)
    done = resume(line)
    print(f"process {rank} of {distributed.get_world_size()} starts after step {done}", flush=True)
    model = DistributedDataParallel(line)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(done + 1, steps + 1):
        # Each rank draws other points, and all average their gradients.
        x = torch.randn(64, 1, generator=torch.Generator().manual_seed(1000 * step + rank)).to(device)
        loss = torch.nn.functional.mse_loss(model(x), 3 * x + 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and (step % SAVE_EVERY == 0 or step == steps):
            save(line, step)

    print(f"y = {line.weight.item():.2f} x + {line.bias.item():.2f}", flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
