"""Default parameter ranges, derived from the scales of the training data.

The ranges follow the units of the features and the targets. The scales are medians or winsorized
statistics, so that an outlier does not shift the ranges.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution

from optuna_nrga._utils import Array
from optuna_nrga.svm import KERNEL_PARAMS, Kernel, Problem

# The shape of the matrix of sampled pairwise distances.
_DISTANCE_ROW_COUNT = 128
_DISTANCE_COLUMN_COUNT = 1024
# A larger `FeatureScales.width_ratio` indicates unscaled features.
_UNSCALED_WIDTH_RATIO = 5.0
# The lower bound of gamma * median_distance. A wider RBF kernel is effectively linear.
_MIN_RELATIVE_GAMMA = 2.0**-6
# The fraction of the first fold's largest feasible nu that is searched. Other folds differ a bit.
_FEASIBLE_NU_FRACTION = 0.97
# This factor times sqrt(row_count) targets are winsorized at each end, as possible outliers.
_OUTLIER_COUNT_FACTOR = 1 / 8
# The fine target scale in median absolute deviations. The standard deviation of normal data is 1.5.
_MAD_FACTOR = 3.0
# The maximum of coarse / fine. A smaller fine scale measures only the noise on a constant region.
_MAX_TARGET_SCALE_RATIO = 2.0**10

PAPER_RANGES: dict[str, BaseDistribution] = {
    "gamma": FloatDistribution(2.0**-15, 2.0**3, log=True),
    "C": FloatDistribution(2.0**-5, 2.0**15, log=True),
}


class TargetScales(NamedTuple):
    """The scales of the decision values. Both are 1 unless the task is regression.

    Attributes:
        coarse: The standard deviation of the winsorized targets.
        fine: At most `coarse`. It is smaller if most targets are concentrated in a narrow range.
    """

    coarse: float = 1.0
    fine: float = 1.0


class FeatureScales(NamedTuple):
    """The scales of the features. All distances and norms are squared.

    Attributes:
        neighbor_distance: The median distance from a row to its nearest neighbour.
        median_distance: The median distance between two rows.
        median_norm: The median norm of a row, which is the diagonal of the linear kernel.
        width_ratio: The width of the widest feature divided by the median width.
    """

    neighbor_distance: float = 1.0
    median_distance: float = 1.0
    median_norm: float = 1.0
    width_ratio: float = 1.0


@dataclass(frozen=True)
class DataScales:
    """The statistics of a training set that determine the default ranges.

    Attributes:
        max_nu: The largest feasible nu.
        mean_weight: The mean sample weight, which multiplies C.
        named_gammas: The values of gamma="scale" and gamma="auto".
    """

    is_regression: bool
    max_nu: float
    mean_weight: float
    named_gammas: dict[str, float]
    targets: TargetScales
    features: FeatureScales


def compute_data_scales(problem: Problem) -> DataScales:
    points = problem.matrix.rows
    is_regression = problem.formulation.is_regression
    training_rows = np.flatnonzero(problem.duals.upper)
    target_scales = TargetScales()
    if is_regression:
        # A regression has two dual variables for each row. Keep the first of them.
        training_rows = training_rows[training_rows < problem.class_sizes[0]]
        target_scales = _compute_target_scales(problem.duals.targets[training_rows])
    return DataScales(
        is_regression=is_regression,
        max_nu=problem.max_nu,
        mean_weight=float(problem.duals.upper[training_rows].mean()),
        named_gammas={} if points.precomputed else points.compute_named_gammas(training_rows),
        targets=target_scales,
        features=_compute_feature_scales(problem, training_rows),
    )


def _compute_feature_scales(problem: Problem, training_rows: Array) -> FeatureScales:
    """Estimate the scales from the pairwise distances of a random sample of `training_rows`."""
    points = problem.matrix.rows
    # Sort by the row index in X first, so that the sample is independent of the solver's order.
    sorted_rows = training_rows[points.order[training_rows].argsort()]
    shuffled_rows = np.random.default_rng(0).permutation(sorted_rows)
    rows = shuffled_rows[:_DISTANCE_ROW_COUNT]
    columns = shuffled_rows[:_DISTANCE_COLUMN_COUNT]

    # `distances` has the shape (len(rows), len(columns)), or is square for a precomputed kernel.
    if points.precomputed:
        linear_kernel = Kernel("linear")
        products = points.compute_kernel_values(linear_kernel, rows, points, rows)
        norms = points.compute_diagonal(linear_kernel)[rows]
        distances = norms[:, None] + norms - 2 * products
    else:
        norms = points.compute_diagonal(Kernel("poly", 1.0, 0.0, 1))[rows]
        distances = points.scale_gamma(1.0) * points.compute_exact_distances(rows, points, columns)
    if not (distances > 0).any():
        return FeatureScales()

    min_distances = np.where(distances > 0, distances, np.inf).min(axis=1)
    neighbor_distance = _compute_positive_median(min_distances[np.isfinite(min_distances)])
    median_distance = _compute_positive_median(distances[:, :_DISTANCE_ROW_COUNT])
    width_ratio = 1.0
    if not (points.is_sparse or points.precomputed):
        widths = np.ptp(np.quantile(points.features[rows], [0.05, 0.95], axis=0), axis=0)
        width_ratio = float(widths.max()) / _compute_positive_median(widths)
    return FeatureScales(
        neighbor_distance=neighbor_distance,
        median_distance=max(median_distance, neighbor_distance),
        median_norm=_compute_positive_median(norms),
        width_ratio=width_ratio,
    )


def _compute_target_scales(targets: Array) -> TargetScales:
    """Return the scales of regression targets of shape (n,).

    Constant regions, peaks and outliers give similar distributions of the targets, so no single
    scale suits them all. The default ranges cover both scales.
    """
    sorted_targets = np.sort(targets)
    outlier_count = math.ceil(_OUTLIER_COUNT_FACTOR * math.sqrt(len(targets)))
    winsorized = sorted_targets
    if len(targets) > 2 * outlier_count:
        low, high = sorted_targets[outlier_count], sorted_targets[-1 - outlier_count]
        winsorized = sorted_targets.clip(low, high)
    if not np.ptp(winsorized):
        winsorized = sorted_targets
    coarse = float(winsorized.std()) or 1.0

    median = sorted_targets[len(targets) // 2]
    robust_scale = _MAD_FACTOR * _compute_positive_median(np.abs(sorted_targets - median))
    fine = min(max(robust_scale, coarse / _MAX_TARGET_SCALE_RATIO), coarse)
    return TargetScales(coarse, fine)


def _compute_positive_median(values: Any) -> float:
    """Return the median of the positive values, or 1 if there are none."""
    return float(np.median(values[values > 0])) if (values > 0).any() else 1.0


def _make_log_range(low: float, high: float) -> FloatDistribution:
    # Rounding gives the same bounds on machines whose BLAS results differ in the last digits.
    return FloatDistribution(float(f"{low:.3g}"), float(f"{high:.3g}"), log=True)


def compute_default_ranges(
    kernel: str, param_names: Collection[str], scales: DataScales
) -> dict[str, BaseDistribution]:
    """Return the default distribution of each of `param_names` for `kernel`."""
    targets = scales.targets
    # NuSVC is the only classifier with a default tol. Its margin is small if nu is small.
    tol = 1e-3 * math.sqrt(targets.fine * targets.coarse) if scales.is_regression else 1e-6
    max_nu = min(_FEASIBLE_NU_FRACTION * scales.max_nu, 1.0)
    min_nu = max_nu * (2.0**-4 if scales.is_regression else 2.0**-8)
    ranges = {
        "gamma": _compute_gamma_range(kernel, scales.features),
        "degree": IntDistribution(2, 4),
        "coef0": FloatDistribution(0.0, 2.0) if kernel == "poly" else FloatDistribution(-2.0, 0.0),
        "C": _compute_penalty_range(kernel, scales),
        "nu": _make_log_range(min_nu, max_nu),
        "epsilon": _make_log_range(2.0**-8 * targets.fine, targets.coarse),
        "tol": _make_log_range(tol, tol),
    }
    return {
        name: distribution
        for name, distribution in ranges.items()
        if name in param_names and distribution is not None
    }


def _compute_gamma_range(kernel: str, features: FeatureScales) -> FloatDistribution | None:
    if kernel == "rbf":
        # From a nearly linear kernel to one that is almost zero at a row's nearest neighbour.
        high = max(2.0 / features.neighbor_distance, 16.0 / features.median_distance)
        return _make_log_range(_MIN_RELATIVE_GAMMA / features.median_distance, high)
    if not KERNEL_PARAMS.get(kernel):
        return None
    # Outside this range tanh saturates, and a polynomial kernel is only rescaled, as by C.
    return _make_log_range(2.0**-7 / features.median_norm, 4.0 / features.median_norm)


def _compute_penalty_range(kernel: str, scales: DataScales) -> FloatDistribution:
    """Return the range of C.

    The upper bound grows with `width_ratio`: narrow features have little effect on the kernel, so
    the model needs a larger C to use them.
    """
    features = scales.features
    fine_unit = scales.targets.fine / scales.mean_weight
    coarse_unit = scales.targets.coarse / scales.mean_weight
    if kernel == "rbf":
        # A regression has many free variables, so its fits are slow and erratic at a smaller C.
        max_factor = 2.0**10 if scales.is_regression else 2.0**15
        if features.width_ratio > _UNSCALED_WIDTH_RATIO:
            max_factor *= 8
        return _make_log_range(2.0**-3 * fine_unit, max_factor * coarse_unit)
    if not KERNEL_PARAMS.get(kernel):
        max_factor = max(2.0**13, min(2.0**8 * features.width_ratio**2, 2.0**24))
        return _make_log_range(
            2.0**-5 * fine_unit / features.median_distance,
            max_factor * coarse_unit / features.median_distance,
        )
    return _make_log_range(2.0**-5 * fine_unit, 2.0**12 * coarse_unit)
