"""Format 3 adds the catalog of stored data."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from rayfleet_actors.head.store.database import STORE_FILE
from rigs.library import HOUR, LibraryWorld, files_of_tar

HERE = Path(__file__).parent


@pytest.fixture
def world(tmp_path):
    with closing(sqlite3.connect(tmp_path / STORE_FILE)) as file:
        file.executescript((HERE / "store-3.sql").read_text())
    shutil.copytree(HERE / "data-3", tmp_path / "data")
    with LibraryWorld(tmp_path) as world:
        world.now += HOUR
        yield world


def test_a_store_of_format_3_opens_with_its_code_inputs_outputs_and_bill(world):
    prep = world.scheduler.action("prep")
    [tokens] = world.inventory.references.inputs("train")

    assert world.wait(world.library.code.read(prep["spec"]["code"], 0)) == b"code"
    assert world.files(prep["spec"]["inputs"]["data"].removeprefix("tree:")) == {"outputs/corpus": b"words"}
    assert world.files(tokens.tree) == {"outputs/tokens": b"tokens", "outputs/corpus": b"words"}
    assert files_of_tar(world.tar("train")) == {"model": b"weights"}
    assert world.library.snapshot("train").sequence == 3
    assert "removed" in [line["key"] for line in world.scheduler.cost()["lines"]]


def test_its_counts_go_on_from_where_they_were(world):
    world.collect(after=7 * HOUR)

    assert len(world.stored()) == 7
    assert world.library.usage().kept == sum(listed.size for listed in world.objects.listing("objects"))
