"""What the provider does on the head, for Ray's autoscaler."""
