"""The two-day example as HTTP requests."""

import two_day_market as market

INFER_REQUEST = {"step": 0, "paths": 1, "features": [0, 1], "previous_holdings": [0, 0]}


def make_batch(seed=123, first_path=0, **overrides):
    """Return the `batch` field of an upload of 64 paths."""
    return {
        "paths": 64,
        "provenance": {"dataset_id": "gbm", "first_path": first_path},
        **market.arrays(seed),
        **overrides,
    }


def create_two_day_model(http, model_id="m"):
    """Create the example's model with the training batches "a" and "b" and the validation batch "v"."""
    http.post_model(model_id, backend="volt_burn", config=market.CONFIG)
    http.run_operation(
        "register_dataset", model_id, dataset_id="gbm", partitions=market.partitions("train", "train", "validation")
    )
    for name, split, first_path, seed in (
        ("a", "train", 0, 123),
        ("b", "train", 64, 124),
        ("v", "validation", 128, 999),
    ):
        http.run_operation("upload", model_id, batch_id=name, split=split, batch=make_batch(seed, first_path))
