"""Weighted sums of RBF kernel rows that are computed from the features and never stored.

With few features, computing a kernel value is faster than reading it from memory.
"""

import math

import numpy as np

from optuna_nrga._utils import Array
from optuna_nrga.svm.solver._compiled.distances import MAX_EXPONENT, compute_negative_exp2
from optuna_nrga.svm.solver._compiled.jit import compile_helper
from optuna_nrga.svm.solver._compiled.records import LANES, KernelSource
from optuna_nrga.svm.solver._compiled.simd import (
    broadcast,
    compare_greater,
    count_set_bits,
    get_lane_indices,
    load,
    load_masked,
    load_scalar,
    maximum,
    reduce_max,
    store,
    store_masked,
    to_float64,
)

_BATCH_ROWS = 1024  # Rows that stay in the CPU cache during one pass over the columns.
_BATCH_STRIDE = _BATCH_ROWS + LANES  # A batch is padded with rows of weight zero.


@compile_helper
def _find_near_rows(
    batch: Array, squared_radii: Array, n_rows: int, tile: Array, box: Array, near_rows: Array
) -> int:
    """List the rows of `batch` whose cutoff radius reaches the bounding box of a tile's points.

    Args:
        batch: The features of the rows, flattened from shape (n_features, _BATCH_STRIDE).
        tile: The features of the columns, flattened from shape (n_features, LANES).
        box: Scratch memory for the minimum and the maximum of each feature.
        near_rows: Receives the indices of the rows, whose count is returned.
    """
    n_features = len(tile) // LANES
    for feature in range(n_features):
        values = load(tile, feature * LANES)
        box[np.uint64(feature)] = -reduce_max(0.0 - values)
        box[np.uint64(n_features + feature)] = reduce_max(values)
    n_near = 0
    for k in range(0, n_rows, LANES):
        distance = broadcast(np.float32(0.0))
        for feature in range(n_features):
            x = load(batch, feature * _BATCH_STRIDE + k)
            low, high = box[np.uint64(feature)], box[np.uint64(n_features + feature)]
            excess = maximum(maximum(low - x, x - high), 0.0)
            distance = distance + excess * excess
        mask = compare_greater(load_masked(squared_radii, k, n_rows - k), distance)
        if count_set_bits(mask) == LANES:
            store(near_rows, n_near, get_lane_indices() + k)
            n_near += LANES
            mask = 0
        while mask:
            near_rows[np.uint64(n_near)] = k + count_set_bits(~mask & (mask - 1))
            n_near += 1
            mask &= mask - 1
    store(near_rows, n_near, broadcast(np.int32(n_rows)))  # Padding: that row has weight zero.
    return n_near


@compile_helper
def add_computed_rows(
    source: KernelSource,
    rows: Array,
    weights: Array,
    start: int,
    negligible_term: float,
    out: Array,
) -> int:
    """Run `add_rows` for a source of POINTS, and return the number of terms that it computed.

    Columns are processed one vector at a time, and a row is skipped if all its terms there are
    below `negligible_term`. So if neighbouring points have adjacent indices, a narrow kernel costs
    as little as a sparse matrix.
    """
    points = source.matrix
    column_features = source.transposed_features
    decay_rate = np.float32(source.decay_rate)
    n_features = points.shape[1]
    n_terms = 0
    tile = np.empty(n_features * LANES, np.float32)
    box = np.empty(2 * n_features, np.float32)
    batch = np.empty(n_features * _BATCH_STRIDE, np.float32)
    squared_radii = np.empty(_BATCH_STRIDE, np.float32)
    batch_weights = np.empty(_BATCH_STRIDE, np.float64)
    near_rows = np.empty(_BATCH_STRIDE + LANES, np.int32)
    for batch_start in range(0, len(rows), _BATCH_ROWS):
        n_rows = min(_BATCH_ROWS, len(rows) - batch_start)
        for k in range(n_rows + 1):
            batch_weights[k] = weights[batch_start + k] if k < n_rows else 0.0
            max_exponent = min(math.log2(abs(batch_weights[k]) / negligible_term), MAX_EXPONENT)
            squared_radii[k] = max_exponent / decay_rate
            row = np.uint64(rows[batch_start + min(k, n_rows - 1)])
            for feature in range(n_features):
                batch[np.uint64(feature * _BATCH_STRIDE + k)] = points[row, np.uint64(feature)]

        for column in range(0, len(out), LANES):
            for feature in range(n_features):
                offset = feature * column_features.shape[1] + start + column
                store(tile, feature * LANES, load(column_features, offset))
            n_near = _find_near_rows(batch, squared_radii, n_rows, tile, box, near_rows)
            n_terms += LANES * n_near + n_rows

            # Three rows share each load of the tile, and hide each other's latency. Four would
            # not fit in the registers of AVX2.
            sums = load_masked(out, column, len(out) - column)
            for k in range(0, n_near, 3):
                row_0 = np.uint32(load_scalar(near_rows, k))
                row_1 = np.uint32(load_scalar(near_rows, k + 1))
                row_2 = np.uint32(load_scalar(near_rows, k + 2))
                distance_0 = distance_1 = distance_2 = broadcast(np.float32(0.0))
                for feature in range(n_features):
                    x = load(tile, feature * LANES)
                    feature_start = np.uint64(feature * _BATCH_STRIDE)
                    difference_0 = x - batch[feature_start + row_0]
                    difference_1 = x - batch[feature_start + row_1]
                    difference_2 = x - batch[feature_start + row_2]
                    distance_0 = distance_0 + difference_0 * difference_0
                    distance_1 = distance_1 + difference_1 * difference_1
                    distance_2 = distance_2 + difference_2 * difference_2
                terms = batch_weights[row_0] * to_float64(
                    compute_negative_exp2(decay_rate * distance_0)
                )
                terms = terms + batch_weights[row_1] * to_float64(
                    compute_negative_exp2(decay_rate * distance_1)
                )
                terms = terms + batch_weights[row_2] * to_float64(
                    compute_negative_exp2(decay_rate * distance_2)
                )
                sums = sums + terms
            store_masked(out, column, len(out) - column, sums)
    return n_terms
