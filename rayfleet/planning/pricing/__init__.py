"""What can be rented, what it would cost, and how a bill is split."""
