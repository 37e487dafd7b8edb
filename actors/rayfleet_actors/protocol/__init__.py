"""What the head, the agents and the gateway say to each other."""
