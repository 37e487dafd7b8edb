"""Tries four learning rates with Ray Tune, each on a GPU."""

import os

from model import new_model, train_steps
from ray import tune


def trial(config):
    model = new_model()
    for _ in range(3):
        tune.report({"loss": train_steps(model, config["rate"], steps=10)})


tuner = tune.Tuner(
    tune.with_resources(trial, {"cpu": 1, "gpu": 1}),
    param_space={"rate": tune.grid_search([0.0001, 0.001, 0.01, 0.1])},
    tune_config=tune.TuneConfig(metric="loss", mode="min", reuse_actors=True),
    run_config=tune.RunConfig(name="rates", storage_path=os.path.abspath("results")),
)
best = tuner.fit().get_best_result()
print(f"The best rate is {best.config['rate']}.")
