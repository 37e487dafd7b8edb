from rigs.waiting import until


def test_deleting_by_force_asks_first_and_does_not_wait_for_an_action_that_ignores_term(cli, rig):
    id = cli.out("submit", "--stop-grace", "1h", "--", "sh", "-c", "trap '' TERM; echo deaf; sleep 600")
    until(lambda: "deaf" in cli.out("logs", id))
    node = cli.json("show", id)["node"]

    assert "add -y" in cli.error("nodes", "delete", "--force", node, input="")
    assert "had not saved is lost" in cli("nodes", "delete", "--force", "-y", node).stderr

    until(lambda: node not in [view["id"] for view in cli.json("nodes")])
    first = cli.json("show", id)["attempts"][0]
    assert (first["reason_code"], first["lost"] is None) == ("node_drained", False)
    assert "by force" in first["reason"]
