"""A checkpoint's record of the features that its weights were trained on."""

import itertools
from collections.abc import Sequence

from hedgerow_worker.errors import RequestError
from hedgerow_worker.spec import Spec


class FeatureSchema(Spec, frozen=True):
    """The names of a model's features in column order, and the version of their definitions."""

    version: int
    names: tuple[str, ...]

    def require_names(self, computed_names: Sequence[str]) -> None:
        """Raise `RequestError` for the first column in which `computed_names` differs from `names`."""
        for index, (stored, computed) in enumerate(itertools.zip_longest(self.names, computed_names)):
            if stored != computed:
                cause = f"is {stored!r:.100} in the checkpoint, but its scenario now computes {computed!r:.100}"
                raise RequestError(f"feature_schema.names[{index}]", f"{cause}; train the model again")
