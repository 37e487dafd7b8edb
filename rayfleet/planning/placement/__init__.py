"""Which card of which ready node an action should get, and how much of it."""
