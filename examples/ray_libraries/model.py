"""A tiny model that learns y = 3x + 1, for the examples of Ray's four libraries."""

import torch


def device() -> torch.device:
    """The slice's card, or the CPU where cards are simulated."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def new_model() -> torch.nn.Module:
    return torch.nn.Linear(1, 1).to(device())


def train_steps(model: torch.nn.Module, rate: float, steps: int) -> float:
    """Train for some steps, and give the last loss."""
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for _ in range(steps):
        x = torch.randn(64, 1, device=device())
        loss = torch.nn.functional.mse_loss(model(x), 3 * x + 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


class Predictor:
    """Stands for a model that is slow to load, and is then used many times."""

    def __init__(self) -> None:
        self._model = new_model()
        train_steps(self._model, rate=0.1, steps=200)

    @torch.no_grad()
    def predict(self, values: list[float]) -> list[float]:
        x = torch.tensor(values, dtype=torch.float32, device=device()).unsqueeze(1)
        return self._model(x).squeeze(1).tolist()
