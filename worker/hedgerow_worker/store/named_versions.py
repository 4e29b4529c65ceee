"""Named versions of a model, and rollback to one."""

from collections.abc import Callable

from hedgerow_protos.forms import Fields
from hedgerow_worker import memory
from hedgerow_worker.errors import Reason, RequestError
from hedgerow_worker.spec import Spec
from hedgerow_worker.store.datasets import Name
from hedgerow_worker.store.journal import NAMED, make_reply_entries
from hedgerow_worker.store.model import Model
from hedgerow_worker.store.model_store import Entry

MAX_NAMED_VERSIONS = 1000


class NameRequest(Spec, frozen=True):
    """The fields of a NameVersion call."""

    name: Name
    expected_version: int
    replace: bool = False


class DropRequest(Spec, frozen=True):
    """The fields of a DropVersion call."""

    name: str


class RollBackRequest(Spec, frozen=True):
    """The fields of a RollBack call."""

    name: str
    expected_version: int
    request_id: Name | None = None


def name_version(model: Model, request: NameRequest) -> Fields:
    """Store the current snapshot under `request.name`."""
    reply = {"name": request.name, "version": request.expected_version}
    with model.lock_commits():
        existing = model.named_versions.get(request.name)
        if existing and existing.version == request.expected_version:
            return reply
        snapshot = model.require_version(request.expected_version)
        if existing and not request.replace:
            cause = f"{request.name!r} already names version {existing.version}; set replace to move it"
            raise RequestError("name", cause, Reason.ALREADY_EXISTS)
        if not existing and len(model.named_versions) >= MAX_NAMED_VERSIONS:
            cause = f"this model has its limit of {MAX_NAMED_VERSIONS:,} named versions"
            raise RequestError("name", cause, Reason.LIMIT)
        memory.budget.require("name", 3 * snapshot.train_state.weights.nbytes)
        # Also save the current snapshot, so that a power failure cannot leave the name ahead of the model.
        model.commit_file(Entry(NAMED, request.name, {}, model.journal.write_file(snapshot)), model.unsaved_snapshot)
        model.named_versions[request.name] = snapshot
        model.load_errors.pop((NAMED, request.name), None)
    return reply


def drop_version(model: Model, request: DropRequest) -> Fields:
    """Delete the named version `request.name`, even if it failed to load."""
    with model.lock_commits():
        if (NAMED, request.name) not in model.load_errors:
            model.get_snapshot(request.name, "name")
        model.commit(drop=[(NAMED, request.name)])
        model.named_versions.pop(request.name, None)
        model.load_errors.pop((NAMED, request.name), None)
    return {"dropped": request.name}


def roll_back(model: Model, request: RollBackRequest, is_active: Callable[[], bool]) -> Fields:
    """Commit a new version with the weights and optimizer state of the version `request.name`."""
    fields = request.to_dict()
    if reply := model.replies.get(fields):
        return reply
    with model.acquire_write_lock(is_active), model.lock_commits():
        if reply := model.replies.get(fields):
            return reply
        current, named = model.require_version(request.expected_version), model.get_snapshot(request.name, "name")
        reply = {"version": current.version + 1, "restored_version": named.version}
        model.commit(make_reply_entries(fields, reply), snapshot=current.with_weights_of(named, current.version + 1))
        return model.replies.put(fields, reply)
