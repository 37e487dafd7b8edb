"""The parts of scripts/chaos. Their checks rest on notes kept outside the fleet, not on what it says."""
