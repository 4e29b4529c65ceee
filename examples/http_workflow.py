"""Create, train, evaluate, infer and restore over HTTP. Start `hedgerow serve`, then: python http_workflow.py [URL]"""

import json
import sys
import urllib.error
import urllib.request

import two_day_market as market

URL = (sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080") + "/v2/native/models"


class RefusedError(Exception):
    """An HTTP error response. Its only argument is the parsed body."""


def send(route: str, body: dict | None = None, method: str = "POST") -> dict:
    """Send `body` as JSON to `route` under `URL` and return the parsed response."""
    request = urllib.request.Request(URL + route, json.dumps(body).encode() if body else None, method=method)
    try:
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        raise RefusedError(json.load(error)) from None


def upload(model: str, batch_id: str, split: str, first_path: int, seed: int) -> None:
    """Simulate 64 paths with `seed` and upload them as `batch_id`."""
    batch = {"paths": 64, "provenance": {"dataset_id": "gbm", "first_path": first_path}, **market.arrays(seed)}
    send(f"/{model}/upload", {"batch_id": batch_id, "split": split, "batch": batch})


def main() -> None:
    model = send("", {"config": market.CONFIG})["model_id"]
    send(f"/{model}/register_dataset", {"dataset_id": "gbm", "partitions": market.partitions("train", "validation")})
    upload(model, "train", "train", 0, seed=123)
    upload(model, "validation", "validation", 64, seed=999)
    for version in range(30):
        send(f"/{model}/update", {"batch_id": "train", "expected_version": version})
    print("validation loss:", send(f"/{model}/evaluate", {"batch_id": "validation"})["loss"])

    restored = send("", {"checkpoint": send(f"/{model}/checkpoint")})["model_id"]
    for name in (model, restored):
        today = {"step": 0, "paths": 1, "features": [0.0, 1.0], "previous_holdings": [0.0, 0.0]}
        print("holdings:", send(f"/{name}/infer", today)["holdings"])
        send(f"/{name}", method="DELETE")


if __name__ == "__main__":
    main()
