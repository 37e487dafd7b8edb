import pytest

from rayfleet.errors import InvalidInput
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.service import ServiceSpec


def service(**fields):
    return ServiceSpec.parse({"name": "model", "command": "serve --port $PORT", **fields})


def test_the_defaults_are_knatives():
    scaling = service().autoscaling
    assert (scaling.metric, scaling.load_per_replica, scaling.window) == ("concurrency", 70, 60)
    assert (scaling.min_scale, scaling.initial_scale, scaling.progress_deadline) == (0, 1, 600)
    assert service(autoscaling={"metric": "rps"}).autoscaling.load_per_replica == 140
    assert service().auth == "token"


def test_values_are_read_as_people_write_them_and_survive_storage():
    spec = service(
        readiness="health",
        auth="None",
        autoscaling={"Metric": "RPS", "min-scale": "2", "window": "1m5s", "target_utilization": "50%"},
    )
    assert (spec.readiness, spec.auth) == ("/health", "none")
    assert (spec.autoscaling.min_scale, spec.autoscaling.window) == (2, 65)
    assert spec.autoscaling.load_per_replica == 100
    assert ServiceSpec.parse(spec.dump()) == spec


@pytest.mark.parametrize(
    ("scaling", "named"),
    [
        ({"min_scale": 3, "max_scale": 2}, "min_scale .* max_scale"),
        ({"initial_scale": 3, "max_scale": 2}, "initial_scale .* max_scale"),
        ({"target": 10, "concurrency": 4}, "target .* concurrency"),
        ({"metric": "memory"}, "memory needs a target"),
        ({"metric": "cpu", "min_scale": 0}, "min_scale .* metric cpu"),
        ({"metric": "cpu", "target_utilization": 50}, "target_utilization .* metric cpu"),
        ({"target_utilization": 0.7}, "target_utilization is a percentage"),
        ({"target": "2GiB"}, "target"),
        ({"min_scale": True}, "min_scale"),
        ({"window": "2h"}, "window"),
        ({"window": "soon"}, "window: 'soon' is not a duration"),
        ({"minScale": 1}, "did you mean 'min_scale'"),
        ({"autoscaler_class": "kpa"}, "autoscaler_class applies only with pool: kubernetes"),
        ({"autoscaler_class": "hpa"}, "autoscaler_class hpa .* metric concurrency"),
    ],
)
def test_contradictory_autoscaling_is_refused_by_name(scaling, named):
    with pytest.raises(InvalidInput, match=named):
        service(autoscaling=scaling)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"name": None}, "name: is required"),
        ({"name": "My_Model"}, "lowercase"),
        ({"retries": 2}, "retries does not apply"),
        ({"env": {"PORT": 80}}, "PORT is set by the fleet"),
        ({"command": ["serve", "--port", "$PORT"]}, r"write \$\(PORT\)"),
        ({"readiness": "/a\r\nHost: b"}, "readiness"),
        ({"readiness": "http://localhost/health"}, "readiness"),
        ({"annotations": {"a": "b"}}, "annotations applies only with pool: kubernetes"),
        ({"pool": "kubernetes", "queue_size": 5}, "queue_size"),
        ({"pool": "kubernetes", "autoscaling": {"window": "2s"}}, "window is whole seconds from 6s"),
    ],
)
def test_what_a_service_cannot_honour_is_refused(fields, named):
    with pytest.raises(InvalidInput, match=named):
        service(**fields)


def test_kubernetes_takes_a_class_and_annotations():
    scaling = {"metric": "cpu", "target": "60%", "autoscaler_class": "hpa.autoscaling.knative.dev"}
    spec = service(pool="kubernetes", autoscaling=scaling, annotations={"team": "vision"})
    assert (spec.autoscaling.autoscaler_class, spec.autoscaling.target) == ("hpa", 60)


def test_a_replica_is_an_ordinary_action():
    spec = service(gpu_memory="2GiB", readiness="/health", autoscaling={"max_scale": 2})
    assert ActionSpec.parse(spec.action()).gpu_memory == 2048


def test_only_what_a_replica_runs_makes_a_new_version():
    assert service().same_replicas(service(auth="none", autoscaling={"min_scale": 2}, stop_grace="30s"))
    assert not service().same_replicas(service(env={"MODEL": "b"}))
    assert not service().same_replicas(service(readiness="/health"))
