"""The engines, each a network that maps one date's observation to holdings."""

from hedgerow_worker.errors import RequestError, format_unknown_name
from hedgerow_worker.learning.config import AUTO, HOLDER, PUBLISHED_MLP, SHARED_LSTM, TIME_MLP, Config
from hedgerow_worker.learning.policies import plugin
from hedgerow_worker.learning.policies.auto import Auto
from hedgerow_worker.learning.policies.base import Policy
from hedgerow_worker.learning.policies.holder import Holder
from hedgerow_worker.learning.policies.published import PublishedMlp
from hedgerow_worker.learning.policies.volt import SharedLstm, TimeMlp

_BUILT_IN: dict[str, type[Policy]] = {
    AUTO: Auto,
    TIME_MLP: TimeMlp,
    SHARED_LSTM: SharedLstm,
    PUBLISHED_MLP: PublishedMlp,
}


def list_engines() -> list[str]:
    """Return the names of the built-in engines, then those of the installed plug-ins."""
    return [*_BUILT_IN, *sorted(plugin.find_entry_points().keys() - _BUILT_IN.keys())]


def build_policy(config: Config) -> Policy:
    """Build the policy that `config.policy_engine` names."""
    if config.policy_engine == HOLDER:
        return Holder(config)
    if config.policy_engine in _BUILT_IN:
        return _BUILT_IN[config.policy_engine](config)
    if config.policy_engine not in plugin.find_entry_points():
        raise RequestError("policy_engine", format_unknown_name(config.policy_engine, list_engines()))
    return plugin.Plugin(config)
