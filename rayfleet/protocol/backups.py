"""How a backup travels from the head to the user's machine.

First come any lines: a login script's greeting, and signs of life. Then a line of BEGIN and about how many
bytes follow. Then the archive, which is a tar. Last comes a line of END and the archive's SHA-256.
"""

BEGIN = "rayfleet-begin "
END = "rayfleet-end "
END_LINE_BYTES = len(END) + 64 + 1
