"""Differential test of the accelerated SVMs against scikit-learn's, on ill-conditioned problems.

Each seed gives one case and its outcome. The test suite runs the first cases, and allows no
outcome that begins with "WRONG".
"""

import argparse
import copy
import itertools
import warnings
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import svm
from sklearn.base import is_classifier, is_regressor

import optuna_nrga
from optuna_nrga.svm import FitCache, convert_to_sklearn_svms, get_max_iterations

REFERENCE_MAX_ITER = 200_000  # A case for which LIBSVM needs more has no reference solution.
DECISION_RTOL = 0.05  # Relative to the larger of a decision value and the median magnitude.
MAX_SCORE_DEFICIT = 0.02  # In accuracy or R2.
TEST_ROW_COUNT = 200
SINGLE_ROW_COUNT = 20  # Test rows that are also predicted one at a time.


class TrainingSet(NamedTuple):
    """The arguments of `fit`."""

    X: Any
    y: np.ndarray
    sample_weight: np.ndarray | None


class Case(NamedTuple):
    class_name: str
    params: dict[str, Any]
    train: TrainingSet
    X_test: Any
    y_test: np.ndarray


def make_labels(rng, signal, train_count):
    """Discretise `signal` into two or three classes."""
    if rng.random() < 0.4:  # Balanced classes leave no dual variable free when C is small.
        ranks = signal[:train_count].argsort().argsort()
        return np.append(ranks * 2 // train_count, signal[train_count:] > 0)
    quantiles = [0.3, 0.8][: rng.integers(1, 3)]
    return np.digitize(signal, np.quantile(signal[:train_count], quantiles))


def distort_features(rng, X):
    """Apply a random distortion, or none, to `X` in place."""
    distortion = rng.choice(["none", "offset", "column scales", "outliers", "distant cluster"])
    if distortion == "offset":
        X[:, -1] += 10.0 ** rng.uniform(2, 8)
    elif distortion == "column scales":
        X *= 10.0 ** rng.uniform(-3, 3, X.shape[1])
    elif distortion == "outliers":
        X[rng.integers(len(X), size=2), 0] = 10.0 ** rng.choice([3, 5, 9, 37, 200])
    elif distortion == "distant cluster":
        X[rng.random(len(X)) < 0.3, 0] += 10.0 ** rng.uniform(2, 7)


def make_case(seed):
    """Return a case of SVC or SVR."""
    rng = np.random.default_rng(seed)
    train_count = rng.integers(30, 250)
    feature_count = rng.choice([1, 2, 5, 12, 80])
    X = rng.normal(size=(train_count + TEST_ROW_COUNT, feature_count))
    y = np.sin(X[:, 0]) + X[:, -1] + rng.normal(scale=rng.choice([0.05, 0.5]), size=len(X))
    params = {"kernel": rng.choice(["rbf", "rbf", "linear", "poly", "precomputed"]).item()}
    params["C"] = 10.0 ** rng.choice([rng.uniform(-2, 3), rng.uniform(-9, 8)])

    class_name = ["SVC", "SVC", "SVR"][seed % 3]
    if class_name == "SVR":
        target_scale = 10.0 ** rng.choice([0, rng.uniform(-4, 6)])
        y = target_scale * (y + rng.choice([0, 1e4]))
        params["C"] *= target_scale
        params["epsilon"] = target_scale * rng.choice([0, 1e-3, 0.1, 10])
        params["tol"] = target_scale * 1e-3
    else:
        y = make_labels(rng, y, train_count)

    feature_scale = 10.0 ** rng.choice([0, rng.uniform(-8, 8)])
    distort_features(rng, X)
    X *= feature_scale
    relative_gamma = 10.0 ** rng.choice([rng.uniform(-2, 1), rng.uniform(-10, 4)])
    gamma = relative_gamma / feature_count / feature_scale**2
    params["gamma"] = "scale" if rng.random() < 0.3 else gamma
    params["coef0"] = rng.choice([0.0, 1.0])
    weights = rng.choice([0.0, 0.5, 3.0], train_count) if rng.random() < 0.3 else None
    if params["kernel"] == "precomputed":
        X = np.exp(-gamma * cdist(X, X[:train_count], "sqeuclidean"))
    elif rng.random() < 0.15:
        X = sparse.csr_array(X)
    train = TrainingSet(X[:train_count], y[:train_count], weights)
    return Case(class_name, params, train, X[train_count:], y[train_count:])


def make_nu_case(seed):
    """Return a case of NuSVC, OneClassSVM or NuSVR, on the data of `make_case(seed)`."""
    case = make_case(seed)
    rng = np.random.default_rng([1, seed])
    params = {name: value for name, value in case.params.items() if name != "epsilon"}
    nu_choices = [rng.uniform(0.01, 0.7), 0.5, 10 ** rng.uniform(-4, 0), 1]
    params["nu"] = rng.choice(nu_choices, p=[0.6, 0.2, 0.15, 0.05])
    if case.class_name == "SVC":
        del params["C"]
    return case._replace(class_name=["NuSVC", "OneClassSVM", "NuSVR"][seed % 3], params=params)


def make_reference_case(case):
    """Drop the rows of weight zero from a precomputed kernel, which scikit-learn misindexes."""
    kernel_matrix, y, weights = case.train
    if case.params["kernel"] != "precomputed" or weights is None:
        return case
    has_weight = weights > 0
    train = TrainingSet(
        kernel_matrix[np.ix_(has_weight, has_weight)], y[has_weight], weights[has_weight]
    )
    return case._replace(train=train, X_test=case.X_test[:, has_weight])


def compute_decisions(model, X):
    """Return decision values of shape (rows, class pairs), or (rows, 1) without classes."""
    if is_regressor(model):
        return model.predict(X)[:, None]
    if is_classifier(model):
        model.decision_function_shape = "ovo"
    return model.decision_function(X).reshape(X.shape[0], -1)


def try_fit(model, train):
    """Return the `ValueError` that the fit raises, or None."""
    try:
        model.fit(*train)
    except ValueError as error:
        return error
    return None


def fit_with_warm_start(case, seed):
    """Fit the accelerated SVM after a fit with neighbouring parameters in the same cache."""
    svm_class = getattr(optuna_nrga, case.class_name)
    factor = [0.2, 5][seed % 2]
    neighbour_params = dict(case.params)
    if "C" in case.params:
        neighbour_params["C"] *= factor
    if "nu" in case.params:
        neighbour_params["nu"] *= min(factor, 1.3)
    if case.class_name == "SVR":
        neighbour_params["epsilon"] = 0.0
    max_iter = get_max_iterations(len(case.train.y))  # Bounds a fallback to LIBSVM.
    with FitCache().activate():
        try_fit(svm_class(**neighbour_params, max_iter=max_iter), case.train)
        return svm_class(**case.params).fit(*case.train)


def compute_primal_objective(model, train):
    """Return the training loss plus the regularisation term, which the fit minimises."""
    X, y, weights = train
    if weights is None:
        weights = np.ones(len(y))
    decisions = compute_decisions(model, X)
    dual_coef = sparse.csr_array(model.dual_coef_).toarray()
    support_vectors = X[model.support_] if model.kernel == "precomputed" else model.support_vectors_
    if dual_coef.size:
        kernel_dot_coef = compute_decisions(model, support_vectors) - model.intercept_
    else:
        kernel_dot_coef = np.empty((0, 1))
    nu_weight = model.nu * weights.sum()

    if is_regressor(model):
        errors = abs(decisions[:, 0] - y)
        epsilons = np.append(errors, 0) if model.nu else [model.epsilon]
        loss = min(
            nu_weight * epsilon + weights @ (errors - epsilon).clip(0) for epsilon in epsilons
        )
        return model.C * loss + dual_coef.ravel() @ kernel_dot_coef[:, 0] / 2
    if not is_classifier(model):
        loss = weights @ (-decisions[:, 0]).clip(0) + nu_weight * model.intercept_[0]
        return loss + dual_coef.ravel() @ kernel_dot_coef[:, 0] / 2

    total = 0.0
    orientation = -1 if len(model.classes_) == 2 else 1  # scikit-learn negates binary decisions.
    support_labels = model.classes_.repeat(model.n_support_)
    for pair_index, (i, j) in enumerate(itertools.combinations(range(len(model.classes_)), 2)):
        signs = orientation * ((y == i) * 1.0 - (y == j))
        pair_coef = dual_coef[j - 1] * (support_labels == i) + dual_coef[i] * (support_labels == j)
        loss = (weights * abs(signs)) @ (1 - signs * decisions[:, pair_index]).clip(0)
        squared_norm = pair_coef @ kernel_dot_coef[:, pair_index]
        if model.nu:  # NuSVC rescales its solution, so the objective is taken at the best scale.
            pair_nu_weight = model.nu * weights @ abs(signs)
            total += -(max(pair_nu_weight - loss, 0) ** 2) / squared_norm / 2
        else:
            total += model.C * loss + squared_norm / 2
    return total


def depends_on_batch(model, X, decisions, tolerance):
    """Return whether a row's decision or label differs when it is predicted alone."""
    rows = [X[index : index + 1] for index in range(SINGLE_ROW_COUNT)]
    single_decisions = np.concatenate([compute_decisions(model, row) for row in rows])
    single_labels = np.concatenate([model.predict(row) for row in rows])
    if (abs(single_decisions - decisions[:SINGLE_ROW_COUNT]) > tolerance[:SINGLE_ROW_COUNT]).any():
        return True
    if is_regressor(model):
        return False
    large_batch = X[np.arange(2000) % TEST_ROW_COUNT]
    return (single_labels != model.predict(large_batch)[:SINGLE_ROW_COUNT]).any()


def compare_models(models, case, reference_model, reference_case):
    """Return the outcome for the fitted `models`: the last in alphabetical order, or an error."""
    expected = compute_decisions(reference_model, reference_case.X_test)
    if not np.isfinite(expected).all():
        return "LIBSVM's decisions overflow"
    centre = np.median(reference_case.train.y) if is_regressor(reference_model) else 0
    magnitudes = abs(expected - centre)
    tolerance = DECISION_RTOL * np.maximum(magnitudes, np.median(magnitudes, axis=0))
    # In float64 too, the order of a sum changes its last digits.
    coef_sum = abs(sparse.csr_array(reference_model.dual_coef_).data).sum()
    rounding_error = 1e-14 * (coef_sum + abs(expected))
    rounding_error += 1e-6 * case.params.get("tol", 0)  # A regression can be almost constant.

    X, y = case.X_test, case.y_test
    outcomes = []
    for model in models:
        decisions = compute_decisions(model, X)
        if depends_on_batch(model, X, decisions, 1e-4 * tolerance + rounding_error):
            return "WRONG: a prediction depends on its batch"

        libsvm_decisions = compute_decisions(convert_to_sklearn_svms(copy.copy(model)), X)
        # LIBSVM does not centre a linear kernel. With nu, it also converges far from the origin.
        if "nu" in case.params and model.kernel == "linear":
            squared_norm = np.median((X * X).sum(axis=1))
            rounding_error = rounding_error + 5e-16 * abs(model.dual_coef_).sum() * squared_norm
        if not (abs(decisions - libsvm_decisions) <= 0.02 * tolerance + rounding_error).all():
            return "WRONG: LIBSVM predicts differently with the same model"

        if hasattr(reference_model, "score"):
            score_deficit = reference_model.score(reference_case.X_test, y) - model.score(X, y)
        else:  # A one-class case has no true labels.
            reference_labels = reference_model.predict(reference_case.X_test)
            score_deficit = np.mean(reference_labels != model.predict(X))
        errors = abs(decisions - expected)
        if (errors <= tolerance + rounding_error).all():
            outcomes.append("agrees")
        elif (errors <= tolerance + 10 * model.tol).all():
            outcomes.append("agrees within the tolerance")
        elif score_deficit <= MAX_SCORE_DEFICIT:
            outcomes.append("differs, and scores as well or better")
        elif compute_primal_objective(model, case.train) <= compute_primal_objective(
            reference_model, reference_case.train
        ):
            outcomes.append("scores lower, but is the better solution")
        else:
            return "WRONG: a worse model"
    return max(outcomes)


def classify_case(seed, has_nu=False):
    """Fit the case of `seed` with LIBSVM, a cold start and a warm start. Return the outcome."""
    case = make_nu_case(seed) if has_nu else make_case(seed)
    reference_case = make_reference_case(case)
    reference_model = getattr(svm, case.class_name)(**case.params, max_iter=REFERENCE_MAX_ITER)
    reference_error = try_fit(reference_model, reference_case.train)
    if reference_error is None and reference_model.fit_status_:
        return "LIBSVM does not converge"

    cold_model = getattr(optuna_nrga, case.class_name)(**case.params)
    error = try_fit(cold_model, case.train)
    # scikit-learn raises a plain ValueError for an overflow, so only the message identifies it.
    if has_nu and error is None and "not finite" in str(reference_error):
        return "LIBSVM's decisions overflow"
    if reference_error or error:
        return "the same error" if str(reference_error) == str(error) else "WRONG: only one raises"
    warm_model = fit_with_warm_start(case, seed)
    return compare_models([cold_model, warm_model], case, reference_model, reference_case)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="first seed")
    parser.add_argument("--cases", type=int, default=1000, help="number of seeds")
    parser.add_argument("--nu", action="store_true", help="test NuSVC, OneClassSVM and NuSVR")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    outcomes = {
        seed: classify_case(seed, args.nu) for seed in range(args.first, args.first + args.cases)
    }
    for outcome, count in Counter(outcomes.values()).most_common():
        example_seeds = []
        if not outcome.startswith("agrees"):
            example_seeds = [seed for seed in outcomes if outcomes[seed] == outcome][:12]
        print(f"{count:5} {outcome}", *example_seeds)


if __name__ == "__main__":
    main()
