"""Storage of the result of the study that trained a model."""

from hedgerow_protos.forms import Fields
from hedgerow_worker.errors import Reason, RequestError
from hedgerow_worker.store.journal import STUDY
from hedgerow_worker.store.model import Model
from hedgerow_worker.store.model_store import DataCorruptionError, Entry


def save_study_result(model: Model, result: Fields) -> None:
    """Store `result`, a RunStudyResponse as a dict. It stays in memory only if there is no state directory."""
    name, file = result["study"]["name"], model.journal.write_file(result)
    with model.lock_commits():
        model.commit_file(Entry(STUDY, "", {"name": name}, file))
        model.study = name, file or result


def load_study_result(model: Model) -> Fields:
    """Return the result that `save_study_result` stored, or raise `RequestError` with `Reason.NOT_FOUND`."""
    if model.study is None:
        raise RequestError("model_id", f"{model.id!r} was not made by a study here", Reason.NOT_FOUND)
    if not isinstance(source := model.study[1], str):
        return source
    assert model.journal.store
    try:
        return dict(model.journal.store.read_dict(source))
    except DataCorruptionError as error:
        raise RequestError("model_id", f"its study cannot be loaded: {error}", Reason.NOT_FOUND) from None
