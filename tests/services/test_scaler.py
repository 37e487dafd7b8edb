from rayfleet.specs.service import ServiceSpec
from rayfleet_actors.head.services.scaling import Scaler
from rayfleet_actors.protocol.gateway import Load, Traffic


def scaler(replicas, cpus=1, **autoscaling):
    spec = ServiceSpec.parse({"name": "model", "command": "serve", "cpus": cpus, "autoscaling": autoscaling})
    return Scaler(spec, replicas, now=0)


def traffic(now, queued=0, rps=0):
    return Traffic({}, in_flight=0, queued=queued, idle_since=0, load=[Load(now, 1, queued, rps)])


def using(*cpus):
    return [{"usage": {"cpus": used}} for used in cpus]


def test_cpu_is_a_percentage_of_what_each_replica_reserved():
    assert scaler(2, cpus=0.5, metric="cpu", target=50).step(traffic(1), using(0.5, 0.5), now=1) == 4


def test_a_replica_whose_use_is_unknown_does_not_count_as_idle():
    each = scaler(2, metric="cpu", window=5)
    assert {each.step(traffic(now), using(0.01, None), now) for now in range(1, 30)} == {2}
    assert [each.step(traffic(now), using(0.01, 0.01), now) for now in range(30, 40)][-1] == 1


def test_rps_counts_arrivals_and_not_requests_under_way():
    assert scaler(1, metric="rps").step(traffic(1, queued=1000, rps=280), using(0), now=1) == 2


def test_a_service_goes_on_waking_after_its_client_gave_up_but_not_past_its_deadline():
    each = scaler(0, window=10, progress_deadline=100)
    sizes = [each.step(traffic(now, queued=int(now == 1)), [], now) for now in range(1, 130)]
    assert set(sizes[:100]) == {1} and sizes[-1] == 0
