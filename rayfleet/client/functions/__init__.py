"""`fleet.executor`: runs Python functions on workers, which are actions. `remote/` is sent to them."""
