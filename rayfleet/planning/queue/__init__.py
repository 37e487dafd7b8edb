"""Which waiting request goes next, and why the others wait."""
