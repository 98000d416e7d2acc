import pickle
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import PartialFixedSampler
from optuna.trial import TrialState
from sklearn.base import clone
from sklearn.datasets import load_svmlight_file, make_classification
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import fbeta_score, make_scorer
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC, SVR

from optuna_nrga import BlockKFold, NRGASampler, SVMObjective, inner_study
from optuna_nrga.svm.kernels.points import Points


def run_study(objective, n_trials=6, n_jobs=1, seed=0, **options):
    study = optuna.create_study(sampler=NRGASampler(seed=seed), **options)
    study.optimize(objective, n_trials=n_trials, n_jobs=n_jobs)
    return study


class InnerResult(NamedTuple):
    outer_params: dict
    inner_params: dict
    value: float | None


def load_inner_results(study):
    return [
        InnerResult(outer_trial.params, inner_trial.params, inner_trial.value)
        for outer_trial in study.trials
        for inner_trial in inner_study(study, outer_trial).trials
    ]


def test_best_value_matches_sklearn_and_beats_untuned_svm(multiclass, sqlite_url):
    study = run_study(SVMObjective(*multiclass), 16, storage=sqlite_url)
    scores = cross_val_score(SVC(**study.best_params), *multiclass, cv=BlockKFold())
    assert study.best_value == pytest.approx(1 - scores.mean(), abs=0.005)
    assert study.best_trial.user_attrs["fold_scores"] == pytest.approx(scores, abs=0.02)
    assert scores.mean() > cross_val_score(SVC(), *multiclass, cv=BlockKFold()).mean()
    assert study.metric_names == ["1 - accuracy"]


def test_svmguide1_reaches_reference_accuracy(public_data):
    X, y = load_svmlight_file(public_data / "svmguide1")
    X_test, y_test = load_svmlight_file(public_data / "svmguide1.t")
    scaler = MinMaxScaler((-1, 1))
    X = scaler.fit_transform(X.toarray())
    X_test = scaler.transform(X_test.toarray())
    objective = SVMObjective(X, y)
    best_params = [run_study(objective, 16, seed=seed).best_params for seed in range(3)]
    test_scores = [SVC(**params).fit(X, y).score(X_test, y_test) for params in best_params]
    assert np.mean(test_scores) >= 0.965


@pytest.mark.parametrize(
    ("scoring", "loss_name", "offset"),
    [("r2", "1 - r2", 1), ("neg_mean_squared_error", "mean_squared_error", 0)],
)
def test_both_directions_find_the_same_parameters(scoring, loss_name, offset, regression):
    objective = SVMObjective(*regression, estimator=SVR(), scoring=scoring)
    minimized = run_study(objective)
    maximized = run_study(objective, direction="maximize")
    assert minimized.best_params == maximized.best_params
    assert minimized.best_value == pytest.approx(offset - maximized.best_value)
    assert (minimized.metric_names, maximized.metric_names) == ([loss_name], [scoring])


@pytest.mark.parametrize("memory_limit", [None, 500_000])
def test_seeded_study_is_independent_of_n_jobs(multiclass, memory_limit):
    serial = SVMObjective(*multiclass, n_jobs=1, memory_limit=memory_limit)
    parallel = SVMObjective(*multiclass, n_jobs=2, memory_limit=memory_limit)
    assert load_inner_results(run_study(serial, 4)) == load_inner_results(run_study(parallel, 4))


def test_study_resumed_in_new_process_equals_uninterrupted_study(binary, sqlite_url):
    objective = SVMObjective(*binary, n_inner_trials=4)
    resumed_study = run_study(objective, 5, storage=sqlite_url, study_name="resumed")
    code = (
        "import optuna, pickle, sys; objective, sampler = pickle.load(sys.stdin.buffer); "
        "study = optuna.load_study(study_name='resumed', storage=sys.argv[1], sampler=sampler); "
        "study.optimize(objective, n_trials=5)"
    )
    payload = pickle.dumps((objective, NRGASampler(seed=0)))
    assert len(payload) < 4 * 200**2  # Smaller than one kernel matrix.
    subprocess.run([sys.executable, "-c", code, sqlite_url], input=payload, check=True)
    assert load_inner_results(resumed_study) == load_inner_results(run_study(objective, 10))


def test_distances_are_computed_once_for_all_gammas(monkeypatch):
    sizes = []
    original_distances = Points.compute_distances

    def record_size(*args):
        distances = original_distances(*args)
        sizes.append(distances.size)
        return distances

    objective = SVMObjective(*make_classification(200, 80, random_state=0), racing=False)
    monkeypatch.setattr(Points, "compute_distances", record_size)
    run_study(objective, 5)
    run_study(objective.flat, 8)
    assert 0 < sum(sizes) <= 5 * 160 * 200


def test_concurrent_trials_can_share_an_objective(multiclass):
    objective = SVMObjective(*multiclass)
    studies = run_study(objective, 8, n_jobs=2), run_study(objective.flat, 40, n_jobs=2)
    for study in studies:
        for trial in study.get_trials(states=[TrialState.COMPLETE]):
            expected_score = objective.fold_scores(trial.params).mean()
            assert 1 - trial.value == pytest.approx(expected_score, abs=0.011)


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_frozen_and_fixed_trials_can_be_replayed(direction, binary):
    objective = SVMObjective(*binary)
    study = run_study(objective, 3, direction=direction)
    for trial in (study.best_trial, optuna.trial.FixedTrial(study.best_params)):
        assert (
            objective(trial) == objective.flat(trial) == pytest.approx(study.best_value, abs=0.006)
        )
    assert inner_study(study, np.int64(1)).trials == inner_study(study, 1).trials


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_partial_fixed_sampler_fixes_params_and_keeps_sampler_settings(binary):
    def run_with_fixed_params(params, method_name, n_trials):
        sampler = PartialFixedSampler(params, NRGASampler(seed=0, n_inner_trials=3))
        study = optuna.create_study(sampler=sampler)
        study.optimize(getattr(SVMObjective(*binary), method_name), n_trials=n_trials)
        return study

    results = load_inner_results(run_with_fixed_params({"C": 1.0}, "__call__", 4))
    assert {result.inner_params["C"] for result in results} == {1.0}
    assert (
        len(
            {
                trial.params["gamma"]
                for trial in run_with_fixed_params({"C": 1.0}, "flat", 20).trials
            }
        )
        == 20
    )
    assert len(load_inner_results(run_with_fixed_params({"gamma": 0.1}, "__call__", 2))) == 6


@pytest.mark.parametrize("method_name", ["__call__", "flat"])
@pytest.mark.parametrize("component", ["data", "folds", "scoring", "estimator"])
def test_study_with_different_fingerprint_is_rejected(component, method_name, binary):
    X, y = binary
    arguments = {"X": X, "y": y, "scoring": make_scorer(fbeta_score, beta=1)}
    overrides = {
        "data": {"X": X + (X[5, 2] == X)},
        "folds": {"cv": 4},
        "scoring": {"scoring": make_scorer(fbeta_score, beta=2)},
        "estimator": {"estimator": SVC(class_weight="balanced")},
    }[component]
    study = run_study(getattr(SVMObjective(**arguments), method_name), 1)
    study.optimize(
        getattr(SVMObjective(**arguments, estimator=SVC(cache_size=9), n_jobs=1), method_name), 1
    )
    with pytest.raises(ValueError, match=f"different {component},"):
        study.optimize(getattr(SVMObjective(**arguments | overrides), method_name), n_trials=1)


def test_default_ranges_are_restored_from_the_study(binary, monkeypatch):
    study = run_study(SVMObjective(*binary).flat, 1)
    monkeypatch.setattr(
        "optuna_nrga.model_selection.param_space.default_ranges._make_log_range",
        lambda *_: FloatDistribution(1, 2),
    )
    study.optimize(SVMObjective(*binary).flat, n_trials=1)
    assert study.trials[0].distributions == study.trials[1].distributions


def test_paper_space_has_the_published_ranges(binary):
    assert run_study(SVMObjective(*binary, space="paper").flat, 1).trials[0].distributions == {
        "C": FloatDistribution(2**-5, 2**15, log=True),
        "gamma": FloatDistribution(2**-15, 2**3, log=True),
    }


def test_each_kernel_samples_only_its_own_parameters(binary):
    space = {"kernel": CategoricalDistribution(["linear", "poly", "rbf", "sigmoid"])}
    study = run_study(SVMObjective(*binary, space=space, n_inner_trials=3), 16)
    assert {
        trial.params["kernel"]: set(trial.params) - {"kernel", "C"} for trial in study.trials
    } == {
        "linear": set(),
        "poly": {"gamma", "degree", "coef0"},
        "rbf": {"gamma"},
        "sigmoid": {"gamma", "coef0"},
    }


def test_non_default_estimator_parameters_are_not_searched(binary, regression):
    poly_objective = SVMObjective(*binary, estimator=SVC(kernel="poly", degree=2))
    svr_objective = SVMObjective(*regression, estimator=SVR(epsilon=3.0, tol=0.01))
    assert (
        set(run_study(poly_objective, 1).best_params)
        == set(run_study(svr_objective, 1).best_params)
        == {"gamma", "C"}
    )


def test_pipeline_parameters_are_outer(binary):
    pipeline = make_pipeline(StandardScaler(), PCA(), SVC())
    space = {"pca__n_components": IntDistribution(1, 4), "svc__gamma": FloatDistribution(0.3, 0.3)}
    study = run_study(SVMObjective(*binary, estimator=pipeline, space=space, racing=False), 4)
    assert set(inner_study(study, 0).best_params) == {"svc__C"}
    assert sorted(trial.params["pca__n_components"] for trial in study.trials) == [1, 2, 3, 4]
    for trial in study.trials:
        model = clone(pipeline).set_params(**trial.params)
        expected = cross_val_score(model, *binary, cv=BlockKFold()).mean()
        assert 1 - trial.value == pytest.approx(expected, abs=0.0051)


def test_trials_explore_new_inner_values_without_outer_parameters(binary):
    study = run_study(SVMObjective(*binary, estimator=SVC(kernel="linear"), racing=False), 3)
    assert len({result.inner_params["C"] for result in load_inner_results(study)}) > 25


def test_categorical_inner_value_is_in_best_params(binary, sqlite_url):
    space = {"C": CategoricalDistribution(np.array([1, 10]))}
    study = run_study(SVMObjective(*binary, space=space), 3, storage=sqlite_url)
    assert study.best_params["C"] == inner_study(study, study.best_trial).best_params["C"]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"C": FloatDistribution(1, 2)}, "Did you mean 'svc__C'"),
        ({"svc__C": []}, "no values"),
        ({"svc__C": FloatDistribution(0, 2)}, "'C' parameter"),
        ({"svc__gamma": ["wide", 1]}, "'gamma' parameter"),
        ({"svc__degree": IntDistribution(2, 3)}, "ignore"),
        ({"svc__kernel": CategoricalDistribution(["rbf", "precomputed"])}, "precomputed"),
        ("wide", "'paper'"),
    ],
)
def test_invalid_space_raises_descriptive_error(space, message, binary):
    with pytest.raises((TypeError, ValueError), match=message):
        SVMObjective(*binary, estimator=make_pipeline(StandardScaler(), SVC()), space=space)


def test_unconverged_candidate_is_infeasible_and_not_selected(binary):
    X, y = binary
    space = {"C": CategoricalDistribution([1e-8, 2.0**15])}
    objective = SVMObjective(1000 * X, y, estimator=SVC(kernel="linear"), space=space, racing=False)
    with pytest.warns(ConvergenceWarning, match="Scale the features") as caught:
        study = run_study(objective, 2)
    assert len(caught) == 1
    violations = {
        trial.params["C"]: trial.constraints["capped"] for trial in inner_study(study, 0).trials
    }
    assert violations == {1e-8: 0.0, 2.0**15: 1.0}
    assert study.best_params == {"C": 1e-8}


def test_missing_libsvm_extra_is_named_in_error(binary, monkeypatch):
    monkeypatch.setitem(sys.modules, "libsvm.svm", None)
    with pytest.raises(ImportError, match="'libsvm' extra"):
        SVMObjective(*binary, solver="libsvm")
