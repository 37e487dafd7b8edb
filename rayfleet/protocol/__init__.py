"""What clients, the head and the provider tell each other."""
