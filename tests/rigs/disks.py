"""A store whose disk fills up between two writes."""


def refuse_events(store):
    """From now on, writing an event fails, and all other writes succeed."""
    store.db.execute(
        "CREATE TEMP TRIGGER disk_is_full BEFORE INSERT ON events "
        "BEGIN SELECT RAISE(ABORT, 'database or disk is full'); END"
    )


def accept_events(store):
    store.db.execute("DROP TRIGGER disk_is_full")
