"""Fold scores against scikit-learn's, through `SVMObjective.fold_scores`."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import model_selection
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.impute import SimpleImputer
from sklearn.metrics import f1_score, get_scorer, get_scorer_names, hinge_loss, make_scorer
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    KernelCenterer,
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    StandardScaler,
    scale,
)
from sklearn.svm import SVC, SVR

from optuna_nrga import SVMObjective

PARAMS = {"C": 3.0, "gamma": 0.2}
PIPELINE_PARAMS = {"svc__C": 3.0, "svc__gamma": 0.2}


def assert_scores_match(X, y, estimator=None, params=PARAMS, atol=1e-9, solver="smo", **options):
    """Compare with `cross_val_score`, at a `tol` so small that no prediction depends on it."""
    estimator = clone(SVC() if estimator is None else estimator)
    estimator.set_params(**{name: 1e-5 for name in estimator.get_params() if name.endswith("tol")})
    options.setdefault("cv", 5)
    actual = SVMObjective(X, y, estimator=estimator, solver=solver, **options).fold_scores(params)
    expected = model_selection.cross_val_score(estimator.set_params(**params), X, y, **options)
    assert_allclose(actual, expected, atol=atol, rtol=atol)


@pytest.mark.parametrize("load_dataset", [load_breast_cancer, load_wine])
def test_grid_scores_match_sklearn_in_random_order_of_c(load_dataset):
    X, y = load_dataset(return_X_y=True)
    X = scale(X)
    grid = {"C": 2.0 ** np.arange(-5, 16, 4), "gamma": 2.0 ** np.arange(-15, 4, 3)}
    results = model_selection.GridSearchCV(SVC(), grid, refit=False).fit(X, y).cv_results_
    objective = SVMObjective(X, y, cv=5)
    permutation = np.random.default_rng(0).permutation(42)
    order = sorted(permutation, key=lambda index: results["params"][index]["gamma"])
    actual = [objective.fold_scores(results["params"][index]).mean() for index in order]
    assert_allclose(actual, results["mean_test_score"][order], atol=0.006)  # One row of wine.


@pytest.mark.parametrize("solver", ["smo", "libsvm"])
@pytest.mark.parametrize(
    ("svm_params", "params"),
    [
        ({"kernel": "rbf"}, PARAMS),
        ({"kernel": "linear"}, {"C": 0.5}),
        ({"kernel": "poly", "degree": 2, "coef0": 1.0}, PARAMS),
        ({"kernel": "poly"}, PARAMS),
        ({"kernel": "sigmoid", "coef0": -1.0}, {"C": 3.0, "gamma": 0.005}),
    ],
)
def test_scores_match_sklearn_for_each_kernel_and_solver(
    svm_params, params, solver, multiclass, regression
):
    if solver == "libsvm":
        pytest.importorskip("libsvm")
    assert_scores_match(*multiclass, SVC(**svm_params), params, solver=solver)
    assert_scores_match(*regression, SVR(**svm_params), params | {"epsilon": 5.0}, 1e-4, solver)


@pytest.mark.parametrize(
    "svm_params", [{"kernel": "sigmoid", "coef0": 1.0}, {"kernel": "poly", "coef0": -1.0}]
)
def test_non_convex_dual_matches_libsvm_in_any_order_of_c(svm_params, binary):
    objective = SVMObjective(*binary, estimator=SVC(**svm_params), cv=5)
    for C in (100.0, 1.0, 30.0):
        expected = model_selection.cross_val_score(SVC(**svm_params, C=C, gamma=0.5), *binary)
        assert_allclose(objective.fold_scores({"C": C, "gamma": 0.5}), expected)


def test_omitted_params_default_to_those_of_the_estimator(multiclass):
    for gamma in ("scale", "auto"):
        assert_scores_match(*multiclass, SVC(gamma=gamma), {"C": 1})


def test_scores_match_sklearn_for_precomputed_kernel(multiclass):
    X, y = multiclass
    svc = SVC(kernel="precomputed")
    assert_scores_match(rbf_kernel(X), y, svc, {"C": 3.0})
    assert_scores_match(rbf_kernel(X), y, make_pipeline(KernelCenterer(), svc), {"svc__C": 3.0})


def test_scores_match_sklearn_for_near_identity_kernel():
    X = np.arange(40.0)[:, None]
    y = X[:, 0] >= 20
    split = [(np.arange(0, 40, 2), np.arange(1, 40, 2))]
    assert_scores_match(X, y, params={"C": 0.5, "gamma": 50.0}, cv=split)
    assert SVMObjective(X, y, cv=split).fold_scores({"C": 0.5, "gamma": 50.0}) > 0.9


@pytest.mark.parametrize("labels", [["no", "yes", "é", "=1"], [-1, 7, 3, 0], [1.0, 2.0, 5.0, 9.0]])
def test_scores_match_sklearn_for_each_label_type(labels, multiclass):
    X, y = multiclass
    assert_scores_match(X, np.array(labels)[y])
    assert_scores_match(pd.DataFrame(X), pd.Series(np.array(labels)[y], dtype="category"))
    assert_scores_match(X.tolist(), (y > 0).tolist())


@pytest.mark.parametrize("preprocess", [False, True])
@pytest.mark.parametrize(
    "cv",
    [
        model_selection.RepeatedStratifiedKFold(n_splits=3, n_repeats=2, random_state=0),
        model_selection.ShuffleSplit(1, train_size=0.5, test_size=0.2, random_state=0),
        model_selection.TimeSeriesSplit(3),
        model_selection.PredefinedSplit(np.arange(300) % 4 - 1),
        [(np.arange(400) % 250, np.arange(200, 300))],
    ],
    ids=lambda cv: type(cv).__name__,
)
def test_scores_match_sklearn_for_each_splitter(cv, preprocess, multiclass):
    if preprocess:
        assert_scores_match(
            *multiclass, make_pipeline(StandardScaler(), SVC()), PIPELINE_PARAMS, cv=cv
        )
    else:
        assert_scores_match(*multiclass, cv=cv)


def test_scores_match_sklearn_for_leave_one_out(binary):
    assert_scores_match(binary[0][:30], binary[1][:30], cv=model_selection.LeaveOneOut())


def test_training_and_held_out_groups_are_disjoint(binary, regression):
    groups = np.arange(200) % 23
    for (X, y), estimator in [(binary, SVC()), (regression, SVR())]:
        folds = SVMObjective(X, y, estimator=estimator, groups=groups).validation.data.splits
        assert len(folds) == 5
        assert not any(set(groups[fold.train]) & set(groups[fold.test]) for fold in folds)
    assert_scores_match(*binary, cv=model_selection.LeaveOneGroupOut(), groups=groups % 4)


def test_unseeded_splitter_gives_reproducible_folds_and_is_not_modified(binary):
    cv = model_selection.KFold(shuffle=True)
    assert SVMObjective(*binary, cv=cv).fingerprint == SVMObjective(*binary, cv=cv).fingerprint
    assert cv.random_state is None


def test_transformers_are_not_fitted_on_held_out_rows(binary):
    X, y = binary
    X[0] *= 1000
    assert_scores_match(X, y, make_pipeline(MinMaxScaler(), SVC()), PIPELINE_PARAMS)


def test_scores_match_sklearn_for_categorical_and_missing_values(binary):
    X, y = binary
    table = pd.DataFrame(X).add_prefix("x").assign(colour=np.where(X[:, 0] > 0, "red", "blue"))
    table.loc[::7, "x1"] = np.nan
    columns = ColumnTransformer([("c", OneHotEncoder(), ["colour"])], remainder=SimpleImputer())
    inner_pipeline = make_pipeline(StandardScaler(), "passthrough", SVC())
    params = {f"pipeline__{name}": value for name, value in PIPELINE_PARAMS.items()}
    assert_scores_match(table, y, make_pipeline(columns, inner_pipeline), params)


def test_scores_match_sklearn_for_duplicate_rows_constant_column_and_int64_indices(binary):
    X, y = binary
    X, y = np.vstack([X, X[:40]]), np.append(y, 1 - y[:40])
    expected = model_selection.cross_val_score(SVC(**PARAMS, tol=1e-5), X, y)
    wide_X = sparse.csr_array(X)
    wide_X = sparse.csr_array(
        (wide_X.data, wide_X.indices * np.int64(10**9), wide_X.indptr), (240, 2**33)
    )
    for features in (np.column_stack([X, np.full(240, 7e6)]), wide_X):
        assert_allclose(
            SVMObjective(features, y, estimator=SVC(tol=1e-5), cv=5).fold_scores(PARAMS), expected
        )


def test_scores_match_sklearn_for_sparse_input(binary):
    X = sparse.random(200, 2000, 0.01, "csc", random_state=0)
    assert_scores_match(X, binary[1], scoring="roc_auc", atol=1e-3)
    assert_scores_match(X, binary[1], make_pipeline(MaxAbsScaler(), SVC()), PIPELINE_PARAMS)


def test_scoring_does_not_modify_the_input(binary):
    X, y = binary
    original_X = X.copy()
    SVMObjective(X, y).fold_scores(PARAMS)
    assert (original_X == X).all()


@pytest.mark.parametrize("class_weight", ["balanced", {0: 0.2, 3: 5}])
def test_class_weights_are_computed_on_the_training_rows(class_weight, multiclass):
    X, y = multiclass
    order = np.argsort(y + np.random.default_rng(0).normal(scale=1.5, size=300))
    assert_scores_match(
        X[order], y[order], SVC(class_weight=class_weight), cv=model_selection.KFold(3)
    )


@pytest.mark.parametrize("scoring", [None, "f1_macro", "neg_mean_absolute_error"])
def test_integer_sample_weights_equal_repeated_rows(scoring, multiclass, regression):
    cases = [(multiclass, SVC(tol=1e-5))]
    if scoring != "f1_macro":
        cases.append((regression, SVR(tol=1e-5, epsilon=1.0)))
    for (X, y), svm in cases:
        weights = np.arange(len(y)) % 3
        folds = np.arange(len(y)) % 4
        options = {"estimator": svm, "scoring": scoring}
        weighted = SVMObjective(
            X, y, sample_weight=weights, cv=model_selection.PredefinedSplit(folds), **options
        )
        repeated_X, repeated_y, repeated_folds = (
            np.repeat(values, weights, axis=0) for values in (X, y, folds)
        )
        repeated = SVMObjective(
            repeated_X, repeated_y, cv=model_selection.PredefinedSplit(repeated_folds), **options
        )
        assert_allclose(weighted.fold_scores(PARAMS), repeated.fold_scores(PARAMS), rtol=1e-5)


def test_scores_match_sklearn_when_training_rows_lack_a_class(multiclass):
    X, y = multiclass
    held_out = (y == 1) | (np.arange(300) < 60)
    assert_scores_match(X, y, cv=[(np.flatnonzero(~held_out), np.flatnonzero(held_out))])


REGRESSION_SCORERS = [
    name
    for name in get_scorer_names()
    if get_scorer(name)._score_func.__module__.endswith("_regression")
]


@pytest.mark.parametrize("name", get_scorer_names())
def test_each_builtin_scorer_matches_sklearn_or_raises(name, binary, regression):
    if name in REGRESSION_SCORERS:
        X, y = regression
        assert_scores_match(X, y + 1000, SVR(epsilon=1.0), scoring=name, atol=1e-4)
    elif get_scorer(name)._response_method == "predict_proba":
        with pytest.raises(ValueError, match="CalibratedClassifierCV"):
            SVMObjective(*binary, scoring=name)
    elif name.endswith("_samples"):
        with pytest.raises(ValueError, match="multilabel"):
            SVMObjective(*binary, scoring=name)
    else:
        assert_scores_match(*binary, scoring=name)


def test_scores_match_sklearn_for_custom_scorers(binary, multiclass):
    X, y = binary
    assert_scores_match(X, np.array(["a", "b"])[y], scoring=make_scorer(f1_score, pos_label="a"))
    assert_scores_match(X, y, scoring=lambda model, X, y: model.score(X, y) + X[:, 0].mean())
    assert_scores_match(X, y, scoring=lambda model, X, y: len(model.classes_) + model.shape_fit_[0])
    hinge = make_scorer(hinge_loss, greater_is_better=False, response_method="decision_function")
    assert_scores_match(*multiclass, scoring=hinge, atol=1e-4)


@pytest.mark.parametrize("shape", ["ovr", "ovo"])
def test_decision_values_and_tie_breaking_match_sklearn(shape):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 3)), rng.integers(5, size=300)  # Noise makes votes tie.
    svc = SVC(decision_function_shape=shape, break_ties=shape == "ovr")
    assert_scores_match(X, y, svc, scoring=lambda model, X, y: model.predict(X).mean())
    assert_scores_match(
        X, y, svc, scoring=lambda model, X, y: model.decision_function(X)[:, 1].mean(), atol=1e-4
    )


def generate_invalid_inputs():
    X, y = np.random.default_rng(0).normal(size=(30, 2)), np.arange(30) % 3
    string_labels = np.array(["a", "b", "c"])[y]
    pipeline = make_pipeline(StandardScaler(), SVC())
    yield "NaN", np.where(X > 1, np.nan, X), y, {}
    yield "NaN", np.where(X > 1, np.nan, X), y, {"estimator": pipeline}
    yield "infinity", np.where(X > 1, np.inf, X), y, {}
    yield "y contains NaN", X, np.where(y == 0, np.nan, y), {"estimator": SVR()}
    yield "one class", X, y * 0, {}
    yield "0 sample", X[:0], y[:0], {}
    yield "inconsistent numbers", X, y[1:], {}
    yield "continuous", X, X[:, 0], {}
    yield "Class 'b' has zero weight", X, string_labels, {"sample_weight": y != 1}
    yield "class 'b' the weight 0", X, string_labels, {"estimator": SVC(class_weight={"b": 0})}
    yield "negative", X, y, {"sample_weight": y - 1}
    yield (
        "lacks class 'a'",
        X,
        np.sort(string_labels)[:20].repeat(2)[5:35],
        {"cv": model_selection.KFold(2)},
    )
    yield (
        "roc_auc.*1 sample.*one class",
        X,
        y % 2,
        {"scoring": "roc_auc", "cv": model_selection.LeaveOneOut()},
    )
    yield "r2.*1 sample", X, X[:, 0], {"estimator": SVR(), "cv": model_selection.LeaveOneOut()}
    yield "pos_label", X, string_labels[y % 2], {"scoring": "f1"}
    yield "'f1' cannot score", X, y, {"scoring": ["accuracy", "f1"]}
    yield "racing", X, y, {"racing": "no"}
    yield "'tol'", X, y, {"estimator": SVC(tol=-1)}
    yield "square", X, y, {"estimator": SVC(kernel="precomputed")}
    yield "a model with an SVM", X, y, {"estimator": StandardScaler()}
    yield "solver", X, y, {"solver": "fast"}
    yield "memory_limit", X, y, {"memory_limit": "2GB"}
    yield "n_jobs", X, y, {"n_jobs": 0}
    yield "does not support sample_weight", X, y, {"solver": "libsvm", "sample_weight": y + 1}
    yield "does not support max_iter=9", X, y, {"solver": "libsvm", "estimator": SVC(max_iter=9)}


@pytest.mark.parametrize(
    ("message_pattern", "X", "y", "options"), [*generate_invalid_inputs()], ids=itertools.count()
)
def test_invalid_input_raises_before_any_trial(message_pattern, X, y, options):
    with pytest.raises((TypeError, ValueError), match=message_pattern):
        SVMObjective(X, y, **options)
