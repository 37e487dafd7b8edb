import pytest

from rayfleet.errors import Conflict, FleetError, NotFound
from rayfleet_actors.head.access.secrets import Secrets
from rayfleet_actors.head.store.database import Store


@pytest.fixture
def reopen(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAYFLEET_SECRET_KEY", raising=False)
    store = Store(tmp_path)
    yield lambda: Secrets(store, tmp_path)
    store.close()


def test_a_secret_is_read_again_with_the_generated_key(reopen):
    reopen().set("HUB", "välue\nof two lines")
    secrets = reopen()
    assert secrets.values(["HUB"]) == {"HUB": "välue\nof two lines"}
    assert secrets.missing(["HUB", "OTHER"]) == ["OTHER"]
    with pytest.raises(NotFound, match="rayfleet secret set OTHER"):
        secrets.values(["OTHER"])


def test_a_supplied_key_is_not_written_down_and_its_loss_is_explained(reopen, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYFLEET_SECRET_KEY", "a passphrase")
    reopen().set("HUB", "value")
    assert not (tmp_path / "keys").exists()

    monkeypatch.delenv("RAYFLEET_SECRET_KEY")
    with pytest.raises(Conflict, match="under another key"):
        reopen().values(["HUB"])
    (tmp_path / ".rayfleet").mkdir()
    (tmp_path / ".rayfleet/secret_key").write_text("a passphrase\n")
    assert reopen().values(["HUB"]) == {"HUB": "value"}


@pytest.mark.parametrize(
    ("name", "value"),
    [("a b", "x"), ("A", ""), ("A", "\0"), ("A", "\ud800"), ("A", "é" * 40000)],
    ids=range(5),
)
def test_a_secret_that_no_variable_could_hold_is_refused(reopen, name, value):
    with pytest.raises(FleetError):
        reopen().set(name, value)
    assert reopen().views() == []
