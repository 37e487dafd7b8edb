"""The scheduler's state, as users see it."""
