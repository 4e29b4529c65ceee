"""Run a study whose paths come from the file `files.scenarios`."""

import numpy as np

from hedgerow.client.model_calls import ModelCalls
from hedgerow.connection import OnProgress
from hedgerow.desk import input_files, study_resolution
from hedgerow.desk.manifests import TEST_BATCH
from hedgerow.errors import InvalidInputError
from hedgerow.model import Model
from hedgerow.path_arrays import PathArrays, select_rows
from hedgerow.study_results import StudyResult
from hedgerow_protos.errors import suggest_name
from hedgerow_protos.forms import Fields

_ALLOWED_KEYS = ("name", "files", "objective", "premium", "seed", "config", "training", "assessment")
_TEST_SHARE = 0.2


def run_study(
    client: ModelCalls, study: Fields, model_id: str | None, trained_model: Model | None, progress: OnProgress | None
) -> StudyResult:
    """Train on 80% of the paths and score on the rest, split with a fixed seed. A `trained_model` is only scored."""
    from hedgerow.files import read_scenarios

    for key in study.keys() - _ALLOWED_KEYS:
        raise InvalidInputError(key, f"does not apply with files.scenarios; {suggest_name(key, _ALLOWED_KEYS)}")
    training = _get_table(study, "training", "updates", "batch_paths")
    assessment = _get_table(study, "assessment", "level")
    if "objective" not in study:
        raise InvalidInputError("objective", "is required")
    files = input_files.validate_files(study)
    resolved = study_resolution.ResolvedStudy(study | {"files": files}, files)
    scenarios = read_scenarios(files["scenarios"], **input_files.get_reader_options(files))
    order = np.random.default_rng(1).permutation(PathArrays(scenarios.arrays).count)
    if (test_count := round(_TEST_SHARE * len(order))) < 2:
        raise InvalidInputError("files.scenarios", f"has only {len(order)} paths")
    config = _get_table(study, "config") | {key: study[key] for key in ("objective", "premium", "seed") if key in study}
    train_arrays, test_arrays = (
        select_rows(scenarios.arrays, np.sort(rows)) for rows in (order[test_count:], order[:test_count])
    )
    model = trained_model or client.fit(**train_arrays, config=config, model_id=model_id, progress=progress, **training)
    model.register_dataset(TEST_BATCH, [{"split": "test", "first_path": 0, "paths": test_count}])
    model.upload(TEST_BATCH, "test", dataset_id=TEST_BATCH, first_path=0, **PathArrays(test_arrays).arrays)
    comparison = model.evaluate(TEST_BATCH, compare=True, **assessment).fields["comparison"]
    names = {"instruments": scenarios.instrument_names, "feature_names": scenarios.feature_names}
    reply = {"status": model.status(), "comparison": comparison, "variations": [], "exercise": []} | names
    return StudyResult(model, reply, resolved, client.describe())


def _get_table(study: Fields, name: str, *keys: str) -> Fields:
    """Return `study[name]`, checking that it is a dict and, if `keys` are given, that it has no others."""
    if not isinstance(table := study.get(name, {}), dict):
        raise InvalidInputError(name, "must be a table")
    for key in table.keys() - keys if keys else ():
        raise InvalidInputError(f"{name}.{key}", f"does not apply with files.scenarios; {suggest_name(key, keys)}")
    return table
