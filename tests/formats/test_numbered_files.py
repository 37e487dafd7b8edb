"""Each stored file has a number: an older one is migrated, and a newer one is refused by name."""

import json
from dataclasses import replace

import pytest

from rayfleet.errors import NewerFormat, NotFound
from rayfleet.formats import connection
from rayfleet.protocol import exchange
from rayfleet.protocol.catalog import CardOffer, NodeType
from rayfleet.protocol.exchange import CloudReport, Machine, MachineOrders, Shortage
from rayfleet_actors.head.artifacts.layout import refuse_newer_layout

LAB = connection.Connection("lab", "aws", 1, 2, 3, "token", connection.SshAccess("192.0.2.7", "ubuntu"))
REPORT = CloudReport(5.0, [Machine("i-1", "gpu")], {"gpu": Shortage("none left", 9.0)})
ORDERS = MachineOrders(busy=["i-1"])
NODE_TYPE = NodeType("gpu", 4, 1024, (CardOffer("T4", 16384),))


@pytest.fixture
def connection_file(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYFLEET_HOME", str(tmp_path))
    LAB.save()
    return tmp_path / "clusters/lab/connection.json"


def change(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def test_an_older_connection_file_is_migrated_after_a_copy_is_kept(connection_file, monkeypatch):
    before = connection_file.read_bytes()
    later = replace(connection.CONNECTION, migrations=[lambda record: record | {"cloud": "ec2"}])
    monkeypatch.setattr(connection, "CONNECTION", later)

    assert connection.by_name("lab") == replace(LAB, cloud="ec2")
    assert json.loads(connection_file.read_text())["format"] == 2
    assert connection_file.with_name("connection.json.format-1").read_bytes() == before


def test_a_newer_connection_file_is_refused_by_name(connection_file):
    change(connection_file, format=7)

    with pytest.raises(NewerFormat, match=r"lab/connection.json has format 7, and this .* up to 1"):
        connection.by_name("lab")


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff", b'{"format": 1}', b'{"format": "1"}'])
def test_a_damaged_connection_file_says_how_to_write_it_anew(connection_file, content):
    connection_file.write_bytes(content)

    with pytest.raises(NotFound, match=r"connection.json is damaged. Write it anew"):
        connection.by_name("lab")


def test_a_field_that_a_later_release_added_is_ignored(connection_file, tmp_path):
    REPORT.write(tmp_path)
    ORDERS.write(tmp_path)
    for file in (connection_file, tmp_path / "cloud.json", tmp_path / "holds.json"):
        change(file, added=1)
    change(tmp_path / "cloud.json", machines=[{"id": "i-1", "type": "gpu", "added": 1}])

    assert connection.by_name("lab") == LAB
    assert CloudReport.read(tmp_path) == REPORT
    assert MachineOrders.read(tmp_path) == ORDERS


def test_older_orders_are_migrated_without_touching_the_writers_file(tmp_path, monkeypatch):
    ORDERS.write(tmp_path)
    before = (tmp_path / "holds.json").read_bytes()
    later = replace(exchange.ORDERS, migrations=[lambda record: {"stop": record["busy"]}])
    monkeypatch.setattr(exchange, "ORDERS", later)

    assert MachineOrders.read(tmp_path) == MachineOrders(stop=["i-1"])
    assert (tmp_path / "holds.json").read_bytes() == before


def test_newer_or_damaged_orders_are_never_taken_for_none(tmp_path):
    assert MachineOrders.read(tmp_path) == MachineOrders()
    ORDERS.write(tmp_path)

    change(tmp_path / "holds.json", format=7)
    with pytest.raises(NewerFormat, match=r"holds.json has format 7"):
        MachineOrders.read(tmp_path)

    (tmp_path / "holds.json").write_text("[]")
    with pytest.raises(ValueError, match="is not a JSON object"):
        MachineOrders.read(tmp_path)


def test_a_newer_report_is_named_once_and_confirms_nothing(tmp_path, caplog):
    REPORT.write(tmp_path)
    change(tmp_path / "cloud.json", format=7)

    assert [CloudReport.read(tmp_path), CloudReport.read(tmp_path)] == [None, None]
    assert caplog.text.count("cloud.json has format 7") == 1


def test_a_newer_entry_of_the_catalog_is_refused_by_name():
    with pytest.raises(NewerFormat, match="node type 'gpu' has format 7"):
        NodeType.load(NODE_TYPE.dump() | {"format": 7})


def test_a_newer_folder_of_outputs_is_refused_by_name(tmp_path):
    (tmp_path / "blobs-7").mkdir()

    with pytest.raises(NewerFormat, match="blobs-7 has format 7"):
        refuse_newer_layout(tmp_path)
