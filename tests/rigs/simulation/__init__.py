"""Drives the real scheduler and library through seeded faults, and checks their promises after every step."""

from rigs.simulation.faults import FailingDisk
from rigs.simulation.run import STEPS, BrokenPromise, Simulation

__all__ = ["STEPS", "BrokenPromise", "FailingDisk", "Simulation"]
