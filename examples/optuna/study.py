"""An Optuna study that stays on this computer, while its trials run four at a time on one card."""

from concurrent.futures import FIRST_COMPLETED, wait
from pathlib import Path

import model
import optuna

import rayfleet

TRIALS = 24
WORKERS = 4


def start_trial(study, pool):
    trial = study.ask()
    rate = trial.suggest_float("rate", 1e-4, 1, log=True)
    width = trial.suggest_int("width", 2, 32, log=True)
    return pool.submit(model.train, rate, width), trial


def finish_trial(study, trial, future):
    try:
        loss = future.result()
    except (FloatingPointError, rayfleet.WorkerDied) as error:
        print(f"trial {trial.number} failed: {error}")
        study.tell(trial, state=optuna.trial.TrialState.FAIL)
    else:
        print(f"trial {trial.number} has loss {loss:.4f}")
        study.tell(trial, loss)


optuna.logging.set_verbosity(optuna.logging.WARNING)
study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, constant_liar=True))
fleet = rayfleet.connect()
here = Path(__file__).parent

with fleet.executor(WORKERS, gpu_memory="3GiB", code=here, initializer=model.load_data) as pool:
    running = {}
    for number in range(1, TRIALS + 1):
        future, trial = start_trial(study, pool)
        running[future] = trial
        # Ask for the next trial only when a worker is free, so that it learns from all that have ended.
        while len(running) == WORKERS or (running and number == TRIALS):
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                finish_trial(study, running.pop(future), future)

print(f"best loss {study.best_value:.4f} with {study.best_params}")
