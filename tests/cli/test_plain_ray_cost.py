from rayfleet import Fleet
from rigs.fleet import InProcessFleet


def test_the_line_for_plain_ray_is_not_taken_for_an_action(cli, tmp_path, monkeypatch):
    real_cost = Fleet.cost

    def with_plain_ray(self, **query):
        view = real_cost(self, **query)
        view["lines"].insert(-1, {"key": "plain Ray", "dollars": 7.0, "whole_card_dollars": 7.0})
        return view

    monkeypatch.setattr(Fleet, "cost", with_plain_ray)
    with InProcessFleet(tmp_path) as rig:
        for name, value in rig.environment.items():
            monkeypatch.setenv(name, value)

        assert "plain Ray  $7.00" in cli.out("cost")
