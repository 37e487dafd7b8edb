"""A small network that learns a sine wave. It stands in for your model, and needs no package."""

import math
import random

train_set = []
test_set = []


def load_data():
    """Runs once in each worker, which keeps the data for all of its trials."""
    noise = random.Random(0)
    for data, size in ((train_set, 100), (test_set, 50)):
        inputs = [noise.uniform(-3, 3) for _ in range(size)]
        data.extend((x, math.sin(x) + noise.gauss(0, 0.05)) for x in inputs)


class Unit:
    def __init__(self, start):
        self.weight = start.gauss(0, 1)
        self.bias = start.gauss(0, 1)
        self.share = 0.0

    def activation(self, x):
        return math.tanh(self.weight * x + self.bias)

    def learn(self, x, step):
        activation = self.activation(x)
        inner_step = step * self.share * (1 - activation**2)
        self.share -= step * activation
        self.weight -= inner_step * x
        self.bias -= inner_step


def predict(network, x):
    return sum(unit.share * unit.activation(x) for unit in network)


def train(rate, width, epochs=30):
    """Return the mean squared error on the test set."""
    start = random.Random(1)
    network = [Unit(start) for _ in range(width)]
    for x, y in train_set * epochs:
        error = predict(network, x) - y
        if abs(error) > 100:
            raise FloatingPointError(f"the training diverged at rate {rate:.2g}")
        for unit in network:
            unit.learn(x, rate * error)
    return sum((predict(network, x) - y) ** 2 for x, y in test_set) / len(test_set)
