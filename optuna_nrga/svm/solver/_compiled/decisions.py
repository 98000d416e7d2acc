"""Decision values and one-vs-one votes at new points, as LIBSVM computes them."""

import math

import numpy as np

from optuna_nrga._utils import Array
from optuna_nrga.svm.solver._compiled.distances import compute_negative_exp2
from optuna_nrga.svm.solver._compiled.jit import compile_entry_point, compile_helper
from optuna_nrga.svm.solver._compiled.records import (
    DECISION_TILE_WIDTH as TILE_WIDTH,
    LANES,
    POINTS,
    VALUES,
    Float64Array,
    Float64Matrix,
    Int64Array,
    KernelSource,
)
from optuna_nrga.svm.solver._compiled.simd import (
    broadcast,
    gather,
    load,
    load_masked,
    maximum,
    prefetch,
    select_if_less,
    store,
    store_masked,
    to_float64,
)

_PREFETCH_DISTANCE = 16  # In rows.
_MIN_KERNEL_SCALE = 2.0**-90  # Kernel values flushed to zero are within the error of this value.
# Added to the intercept, a sum below this fraction of it keeps few digits even in float64.
_INTERCEPT_RESOLUTION = 1e-9


@compile_helper
def _fill_tile(
    source: KernelSource, rows: Array, columns: Array, tile_features: Array, tile: Array
) -> None:
    """Compute the kernel between the support vectors `rows` and `TILE_WIDTH` columns.

    Args:
        tile_features: Scratch memory for the features of the columns.
        tile: A flattened (len(rows) + 1, TILE_WIDTH) array. It receives the kernel values, and in
            its last row the maximum absolute value of each column.
    """
    matrix = source.matrix
    decay_rate = np.float32(source.decay_rate)
    stride = matrix.shape[1]
    column_features = source.transposed_features
    for feature in range(len(column_features)):
        for j in range(0, TILE_WIDTH, LANES):
            values = gather(column_features, feature * column_features.shape[1], columns, j)
            store(tile_features, feature * TILE_WIDTH + j, values)
    # The suffixes 0 and 1 denote the two vectors that make up a row of the tile.
    max_0 = max_1 = broadcast(np.float32(_MIN_KERNEL_SCALE))
    for k in range(len(rows)):
        row = rows[k]
        if source.representation == POINTS:
            values_0 = values_1 = broadcast(np.float32(0.0))
            for feature in range(len(column_features)):
                x = matrix[np.uint64(row), np.uint64(feature)]
                offset = feature * TILE_WIDTH
                difference_0 = load(tile_features, offset) - x
                difference_1 = load(tile_features, offset + LANES) - x
                values_0 = values_0 + difference_0 * difference_0
                values_1 = values_1 + difference_1 * difference_1
        else:
            # The hardware prefetcher cannot predict the next rows.
            prefetch_start = rows[np.uint64(min(k + _PREFETCH_DISTANCE, len(rows) - 1))] * stride
            for j in (0, LANES, TILE_WIDTH - 1):
                prefetch(matrix, prefetch_start + columns[j])
            values_0 = gather(matrix, row * stride, columns, 0)
            values_1 = gather(matrix, row * stride, columns, LANES)
        if source.representation != VALUES:
            values_0 = compute_negative_exp2(decay_rate * values_0)
            values_1 = compute_negative_exp2(decay_rate * values_1)
        else:
            max_0, max_1 = maximum(max_0, 0.0 - values_0), maximum(max_1, 0.0 - values_1)
        max_0, max_1 = maximum(max_0, values_0), maximum(max_1, values_1)
        store(tile, k * TILE_WIDTH, values_0)
        store(tile, k * TILE_WIDTH + LANES, values_1)
    store(tile, len(rows) * TILE_WIDTH, max_0)
    store(tile, len(rows) * TILE_WIDTH + LANES, max_1)


@compile_entry_point
def compute_decisions(
    source: KernelSource,
    rows: Int64Array,
    columns: Int64Array,
    class_starts: Int64Array,
    dual_coef: Float64Matrix,
    intercepts: Float64Array,
    baseline_sums: Float64Array,
    votes: Float64Matrix,
    decisions: Float64Matrix,
    relative_sizes: Float64Array,
) -> None:
    """Compute the decision values and the votes at `columns`, which must be ascending.

    Args:
        rows: The kernel row of each support vector, shape (n_support,).
        class_starts: The index of each class's first support vector, shape (n_classes + 1,).
        dual_coef: The coefficients in the layout of a `Solution`, shape (n_classes - 1, n_support).
        baseline_sums: Each dual's decision value minus its intercept at one reference point,
            shape (n_duals,).
        votes: The votes are added to it, shape (n_classes, n_points).
        decisions: Receives the decision values, shape (n_duals, n_points). With hundreds of classes
            that is large, so a caller that needs only the votes passes shape (0, n_points).
        relative_sizes: Receives each column's minimum absolute decision value, relative to the
            size of the summed terms, shape (n_points,). If `decisions` are requested, the
            difference from `baseline_sums` replaces a value that is larger.
    """
    n_classes, n_points = votes.shape

    # 1. Most coefficients are zero, so list the nonzero ones of each dual, in CSR format.
    tile_offsets = np.empty(dual_coef.size + 1, np.int64)
    weights = np.empty(dual_coef.size + 1, np.float64)
    dual_ends = np.empty(len(intercepts), np.int64)
    inverse_norms = np.empty(len(intercepts), np.float64)
    n_nonzeros = 0
    dual_index = 0
    for i in range(n_classes):
        for j in range(i + 1, n_classes):
            squared_norm = 0.0
            for class_code, coef_row in ((i, j - 1), (j, i)):
                for k in range(class_starts[class_code], class_starts[class_code + 1]):
                    weight = dual_coef[coef_row, k]
                    tile_offsets[n_nonzeros] = k * TILE_WIDTH
                    weights[n_nonzeros] = weight
                    n_nonzeros += weight != 0.0  # Branch-free compaction.
                    squared_norm += weight * weight
            dual_ends[dual_index] = n_nonzeros
            inverse_norms[dual_index] = 1.0 / math.sqrt(squared_norm)
            dual_index += 1

    # 2. Compute the kernel for one tile of columns at a time, and evaluate every dual on it.
    tile = np.empty((len(rows) + 1) * TILE_WIDTH, np.float32)
    sums = np.empty(TILE_WIDTH, np.float64)
    min_sizes = np.empty(TILE_WIDTH, np.float64)
    intercept_weight = _INTERCEPT_RESOLUTION if len(decisions) else 1.0
    tile_features = np.empty(len(source.transposed_features) * TILE_WIDTH, np.float32)
    tile_columns = np.empty(TILE_WIDTH, np.int64)
    for tile_start in range(0, n_points, TILE_WIDTH):
        for k in range(TILE_WIDTH):
            tile_columns[k] = columns[min(tile_start + k, n_points - 1)]
            min_sizes[k] = np.inf
        _fill_tile(source, rows, tile_columns, tile_features, tile)
        dual_index = 0
        dual_start = 0
        for i in range(n_classes):
            for j in range(i + 1, n_classes):
                sums_0 = sums_1 = broadcast(0.0)
                for k in range(dual_start, dual_ends[dual_index]):
                    offset, weight = tile_offsets[np.uint64(k)], weights[np.uint64(k)]
                    sums_0 = sums_0 + weight * to_float64(load(tile, offset))
                    sums_1 = sums_1 + weight * to_float64(load(tile, offset + LANES))
                store(sums, 0, sums_0)
                store(sums, LANES, sums_1)
                for point in range(tile_start, min(tile_start + TILE_WIDTH, n_points), LANES):
                    kernel_sum = load(sums, point - tile_start)
                    remaining = n_points - point
                    decision = kernel_sum + intercepts[dual_index]
                    abs_decision = maximum(decision, 0.0 - decision)
                    change = kernel_sum - baseline_sums[dual_index]
                    abs_change = maximum(change, 0.0 - change)
                    abs_change = abs_change + intercept_weight * abs(intercepts[dual_index])
                    size = inverse_norms[dual_index] * select_if_less(
                        abs_change, abs_decision, abs_change, abs_decision
                    )
                    min_size = load(min_sizes, point - tile_start)
                    min_size = select_if_less(size, min_size, size, min_size)
                    store(min_sizes, point - tile_start, min_size)
                    if len(decisions):
                        store_masked(decisions, dual_index * n_points + point, remaining, decision)
                    # A decision value of exactly zero is a vote for class j.
                    vote = select_if_less(broadcast(0.0), decision, 1.0, 0.0)
                    offset_i, offset_j = i * n_points + point, j * n_points + point
                    votes_i = load_masked(votes, offset_i, remaining) + vote
                    store_masked(votes, offset_i, remaining, votes_i)
                    votes_j = load_masked(votes, offset_j, remaining) + (1.0 - vote)
                    store_masked(votes, offset_j, remaining, votes_j)
                dual_start = dual_ends[dual_index]
                dual_index += 1
        for k in range(min(TILE_WIDTH, n_points - tile_start)):
            relative_sizes[tile_start + k] = min_sizes[k] / tile[len(rows) * TILE_WIDTH + k]
