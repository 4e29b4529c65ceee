"""The RPC handlers for early exercise."""

import weakref

import numpy as np
import torch
from google.protobuf.message import Message
from grpc import ServicerContext

from hedgerow_protos.forms import Fields, to_dict, to_message
from hedgerow_protos.v1 import exercise_pb2 as pb
from hedgerow_worker.account.batch import reject_first, validate_array
from hedgerow_worker.errors import RequestError, prefix_error_field
from hedgerow_worker.hedging.scenario import Scenario
from hedgerow_worker.learning.optimizer import TrainState
from hedgerow_worker.learning.policies.holder import Holder
from hedgerow_worker.learning.rollout import ParameterizedPolicy
from hedgerow_worker.pricing.exercise import exercise_valuation, holders
from hedgerow_worker.pricing.exercise.rule import LearnedRule
from hedgerow_worker.pricing.exercise.stopping_problem import StoppingProblem, list_holder_features
from hedgerow_worker.progress import Monitor
from hedgerow_worker.rpc import calls, disclosure
from hedgerow_worker.rpc.calls import Stream
from hedgerow_worker.rpc.conversion import to_fields
from hedgerow_worker.spec import Count, Seed, Spec
from hedgerow_worker.store.registry import Registry
from hedgerow_worker.store.snapshot import Snapshot
from hedgerow_worker.store.study_snapshot import build_study_snapshot, get_study_dataset
from hedgerow_worker.studies.study import TrainedPolicy


class _ValueRequest(Spec, frozen=True):
    scenario: Scenario
    position: int | None = None
    seed: Seed = 1
    model_id: str | None = None

    def resolve_position(self) -> int:
        exercisable = [index for index, position in enumerate(self.scenario.book) if position.is_exercisable]
        if not exercisable:
            raise RequestError("scenario.book", "has no position that can be exercised early")
        if (self.position is None and len(exercisable) > 1) or self.position not in (None, *exercisable):
            raise RequestError("position", f"must be that of an exercisable position: {exercisable}"[:200])
        return exercisable[0] if self.position is None else self.position


class _DecideRequest(Spec, frozen=True):
    date: int
    paths: Count = 1


class ExerciseCalls:
    """Each public method serves the RPC of the same name, which service.proto documents."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self._rules: weakref.WeakKeyDictionary[ParameterizedPolicy, LearnedRule] = weakref.WeakKeyDictionary()

    def value_exercise(self, request: pb.ValueExerciseRequest, context: ServicerContext) -> Stream:
        options = _ValueRequest.parse(to_dict(request))
        scenario, seed, reply = options.scenario, options.seed, dict[str, object]()
        with prefix_error_field("scenario"):
            scenario.check_fields()
        index, method = options.resolve_position(), scenario.holder_settings.method or "regression"

        def compute_reply(monitor: Monitor) -> Fields:
            def compute_valuation() -> object:
                return to_fields(exercise_valuation.value_position(scenario, index, method, seed, monitor))

            def build_snapshot() -> Snapshot:
                with prefix_error_field("scenario"):
                    reply["valuation"] = compute_valuation()
                policy = holders.get_rule_fit(scenario, scenario.book[index], method, seed, monitor).rule.policy
                state = TrainState.from_policy(policy.rollout.policy, policy.rollout.device)
                state.weights.copy_(policy.weights)
                single = Scenario(market=scenario.market, book=(scenario.book[index],), holder=scenario.holder)
                trained = TrainedPolicy(policy.with_weights(state.weights), state, 0)
                return build_study_snapshot(single, seed, trained, list_holder_features(single))

            if method == "numerical":
                return {"valuation": compute_valuation()}
            return {"model_id": self.registry.create(options.model_id, build_snapshot).id} | reply

        return calls.stream_job(pb.ValueExerciseResponse, context, compute_reply)

    def decide_exercise(self, request: pb.DecideExerciseRequest, context: ServicerContext) -> Message:
        fields = to_dict(request)
        snapshot = self.registry.get(request.model_id).get_snapshot(fields.get("version_name"))
        options = _DecideRequest.parse({key: fields[key] for key in ("date", "paths") if key in fields})
        with disclosure.redact_errors():
            return to_message(pb.DecideExerciseResponse, self._decide_exercise(snapshot, options, fields))

    def _decide_exercise(self, snapshot: Snapshot, options: _DecideRequest, fields: Fields) -> Fields:
        rule = self._get_rule(snapshot)
        problem, inputs = rule.problem, {}
        if options.date not in problem.dates:
            dates = ", ".join(map(str, problem.dates[1:]))
            raise RequestError("date", f"must be 0 or a date on which it can be exercised: {dates:.200}")
        for name, width in (("spots", problem.leg_count), ("volatilities", problem.stepper.factor_count)):
            if (name in fields) != bool(width):
                raise RequestError(name, "is required" if width else "must be left out, as this market's are constant")
            if width:
                values = validate_array(name, fields[name], (options.paths, width), torch.float32, non_negative=True)
                inputs[name] = torch.from_numpy(values).double()
        reject_first("spots", inputs["spots"].numpy(), inputs["spots"].numpy() == 0, "must be greater than 0")
        output = rule.evaluate(problem.dates.index(options.date), inputs["spots"], inputs.get("volatilities"), "hedge")
        exercises = output.exercises & (options.date > 0)
        holdings = torch.where(exercises[:, None], 0, output.exposure / inputs["spots"])
        reply = {"version": snapshot.version, "exercise": exercises.tolist(), "payoff": output.payoff.numpy()}
        reply["continuation"] = output.continuation.clamp_min(0).numpy()
        reply["holdings"] = np.ascontiguousarray(holdings) if rule.holder.hedge else None
        return reply

    def _get_rule(self, snapshot: Snapshot) -> LearnedRule:
        if not isinstance(holder := snapshot.policy.rollout.policy, Holder):
            raise RequestError("model_id", "names a hedge, not a holder; value_exercise makes one")
        if (rule := self._rules.get(snapshot.policy)) is None:
            scenario = get_study_dataset(snapshot).scenario
            assert scenario
            with prefix_error_field("scenario"):
                scenario.check_fields()
            problem = StoppingProblem(scenario.market, scenario.book[0]) if len(scenario.book) == 1 else None
            if problem is None or not problem.is_compatible(holder.config):
                raise RequestError("model_id", "names a holder whose networks do not fit its option")
            # The value references a copy of the weak key, because the key itself would never be collected.
            policy = snapshot.policy.with_weights(snapshot.policy.weights)
            rule = self._rules[snapshot.policy] = LearnedRule(problem, policy)
        return rule
