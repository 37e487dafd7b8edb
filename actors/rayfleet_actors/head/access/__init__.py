"""Who may use the fleet, and what it keeps secret: tokens, secrets and certificates."""
