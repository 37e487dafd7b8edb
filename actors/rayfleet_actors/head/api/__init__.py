"""The HTTP API: one module of routes for each subject, all behind the guard."""
