"""Two actors feed one model through the Python client: python client_two_actors.py [HOST:PORT]"""

import sys
from concurrent.futures import ThreadPoolExecutor

import hedgerow
import two_day_market as market


def run_actor(model: hedgerow.Model, actor: int) -> list[int]:
    """Make 30 updates, retrying on a version conflict, and return the versions that they created."""
    model.upload(f"actor {actor}", "train", dataset_id="gbm", first_path=64 * actor, **market.arrays(123 + actor))
    version, accepted = 0, []
    while len(accepted) < 30:
        try:
            version = model.update(f"actor {actor}", expected_version=version)["version"]
            accepted.append(version)
        except hedgerow.StaleVersionError as error:
            version = error.current_version
    return accepted


with hedgerow.connect(sys.argv[1]) if len(sys.argv) > 1 else hedgerow.local() as client, ThreadPoolExecutor() as actors:
    model = client.create_model(market.CONFIG)
    model.register_dataset("gbm", market.partitions("train", "train", "validation"))
    versions, _ = actors.map(run_actor, [model, model], range(2))
    model.upload("validation", "validation", dataset_id="gbm", first_path=128, **market.arrays(999))
    print(f"version {model.version}, validation loss: {model.evaluate('validation').loss}")
    print(f"actor 0 made the versions {versions}")
    model.delete()
