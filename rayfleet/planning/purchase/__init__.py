"""Which nodes to rent, to replace and to give back."""
