"""The head's SQLite file: its schema, its migrations and every query."""
