"""Maps the candidates of a search to points of one unit cube.

Ranges depend on the kernel and on the preprocessing. A coordinate is a position within the
candidate's own range, so that a good position stays good when those change.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from optuna_nrga._utils import Array
from optuna_nrga.model_selection.param_space.distributions import Distributions
from optuna_nrga.model_selection.param_space.space import SearchSpace
from optuna_nrga.samplers import ParamTransform, SearchSpaceTransform


class CandidateEncoder:
    """Has a dimension for each parameter that is searched under any kernel.

    Attributes:
        transform: That of the reference distributions.
        is_outer: Which dimensions an outer trial fixes, shape (n_dims,).
    """

    def __init__(self, space: SearchSpace) -> None:
        distributions: Distributions = {}
        for kernel in reversed(space.kernels):
            distributions |= space.get_kernel_distributions(kernel)
        self.transform = SearchSpaceTransform(
            {
                name: distributions[name]
                for name in sorted(distributions)
                if not distributions[name].single()
            }
        )
        self.is_outer = np.array(
            [name not in space.inner_names for name in self.transform.axes], bool
        )

    def encode(
        self, params: Mapping[str, Any], distributions: Distributions | None = None
    ) -> Array:
        """Return shape (n_dims,), with NaN for a parameter that `params` lacks."""
        point = np.full(len(self.transform), np.nan)
        for index, (name, axis) in enumerate(self.transform.axes.items()):
            if name in params:
                distribution = (distributions or {}).get(name, axis.distribution)
                if distribution != axis.distribution:
                    axis = ParamTransform(distribution)
                point[index] = axis.normalize(distribution.to_internal_repr(params[name]))
        return point

    def get_coordinates(self, point: Array) -> dict[str, float]:
        return dict(zip(self.transform.axes, point.tolist(), strict=True))
