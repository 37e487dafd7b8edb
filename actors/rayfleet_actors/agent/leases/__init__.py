"""Measures, limits and ends what runs in a lease: processes that Ray has started, and not the agent."""
