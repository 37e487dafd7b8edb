"""Labels a table with Ray Data, by two copies of a model, each on a GPU."""

import ray
from model import Predictor


class Label:
    def __init__(self):
        self._predictor = Predictor()

    def __call__(self, batch):
        return {"x": batch["x"], "y": self._predictor.predict(batch["x"].tolist())}


rows = ray.data.read_csv("numbers.csv").repartition(4)
labelled = rows.map_batches(Label, num_gpus=1, batch_size=4, compute=ray.data.ActorPoolStrategy(size=2))
table = labelled.to_pandas().sort_values("x")
table.to_csv("labels.csv", index=False, float_format="%.1f")
print(f"It has labelled {len(table)} rows.")
