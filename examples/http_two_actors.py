"""Two actors feed one model over HTTP. Start `hedgerow serve`, then: python http_two_actors.py [URL]"""

from concurrent.futures import ThreadPoolExecutor

import two_day_market as market
from http_workflow import RefusedError, send, upload

model = send("", {"config": market.CONFIG})["model_id"]
send(
    f"/{model}/register_dataset", {"dataset_id": "gbm", "partitions": market.partitions("train", "train", "validation")}
)


def run_actor(actor: int) -> list[int]:
    """Make 30 updates, retrying on a version conflict, and return the versions that they created."""
    upload(model, f"actor {actor}", "train", 64 * actor, seed=123 + actor)
    version, accepted = 0, []
    while len(accepted) < 30:
        try:
            version = send(f"/{model}/update", {"batch_id": f"actor {actor}", "expected_version": version})["version"]
            accepted.append(version)
        except RefusedError as error:
            if "current_version" not in error.args[0]:
                raise
            version = error.args[0]["current_version"]
    return accepted


with ThreadPoolExecutor() as actors:
    versions, _ = actors.map(run_actor, range(2))
upload(model, "validation", "validation", 128, seed=999)
result = send(f"/{model}/evaluate", {"batch_id": "validation"})
print(f"version {result['version']}, validation loss: {result['loss']}")
print(f"actor 0 made the versions {versions}")
send(f"/{model}", method="DELETE")
