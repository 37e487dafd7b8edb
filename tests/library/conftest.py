import pytest

from rayfleet.storage.folder_objects import FolderObjects
from rayfleet_actors.head.artifacts import storeroom
from rigs.library import LibraryWorld


@pytest.fixture
def world(tmp_path):
    with LibraryWorld(tmp_path) as world:
        yield world


@pytest.fixture
def folder_as_bucket(tmp_path, monkeypatch):
    """A value for fleet.storage that needs no server, where a bucket's own ways do not matter."""
    monkeypatch.setattr(storeroom, "_open_storage", lambda *_: FolderObjects(tmp_path / "bucket"))
    return "s3://never-asked/fleet"


@pytest.fixture
def world_with_bucket(tmp_path, folder_as_bucket):
    with LibraryWorld(tmp_path, storage=folder_as_bucket) as world:
        yield world
