import pytest

from rigs.library import LibraryWorld


@pytest.fixture
def world(tmp_path):
    with LibraryWorld(tmp_path) as world:
        yield world
