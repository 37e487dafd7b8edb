"""How lines are marked that must reach the user through all that `ray up` and `ray down` print."""

WARNING = "rayfleet warning: "
NOTE = "rayfleet note: "
PROGRESS = "rayfleet progress: "  # replaces the last such line
