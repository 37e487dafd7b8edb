"""The scheduler: it observes, plans, writes to its store, then acts."""
