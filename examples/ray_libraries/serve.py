"""Serves a model with Ray Serve on port 8000, from replicas that each have a GPU."""

from model import Predictor
from ray import serve


@serve.deployment(
    ray_actor_options={"num_gpus": 1}, autoscaling_config={"min_replicas": 1, "max_replicas": 2}
)
class Line:
    def __init__(self):
        self._predictor = Predictor()

    def __call__(self, request):
        (y,) = self._predictor.predict([float(request.query_params["x"])])
        return {"y": round(y, 1)}


serve.run(Line.bind(), blocking=True)
