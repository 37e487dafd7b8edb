"""All that runs in the scheduler's process on the head."""
