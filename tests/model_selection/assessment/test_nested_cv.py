from types import SimpleNamespace

import numpy as np
import optuna
import pandas as pd
import pytest
import sklearn
from scipy import sparse, stats
from sklearn import model_selection
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_iris
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC, SVR

from optuna_nrga import BlockKFold, GridSearchCV, NRGASearchCV, assess


def make_search(model=None, **options):
    return NRGASearchCV(model or SVC(), n_trials=2, random_state=0, **options)


@pytest.mark.parametrize("scoring", ["accuracy", "roc_auc"])
def test_fold_scores_and_predictions_match_sklearn(binary, scoring):
    search = make_search(scoring=scoring)
    result = assess(search, *binary)
    folds = BlockKFold()
    boosting = HistGradientBoostingClassifier(random_state=0)
    models = {"tuned": search, "untuned": SVC(), "boosting": boosting}
    for name, model in (models | {"constant": DummyClassifier()}).items():
        expected = model_selection.cross_val_score(model, *binary, cv=folds, scoring=scoring)
        np.testing.assert_allclose(result.scores[name], expected, atol=0.003)
    expected = model_selection.cross_val_predict(search, *binary, cv=folds)
    np.testing.assert_array_equal(result.predictions["predicted"], expected)
    assert result.params.shape == (5, 2)
    assert not hasattr(search, "best_params_")


def test_interval_uses_corrected_resampled_variance(binary):
    result = assess(
        make_search(), *binary, cv=model_selection.StratifiedKFold(5, shuffle=True, random_state=0)
    )
    margin_factor = stats.t.ppf(0.975, 4) * (1 / 5 + 1 / 4) ** 0.5
    tuned = result.table.loc["tuned"]
    constant = result.table.loc["constant"]
    assert tuned.score - tuned.low == pytest.approx(margin_factor * result.scores["tuned"].std())
    gains = result.scores["tuned"] - result.scores["constant"]
    assert constant.gain_low == pytest.approx(gains.mean() - margin_factor * gains.std())
    assert result.table["beyond_chance"].tolist() == [False, False, False, True]
    assert f"{constant.gain:+.3g}, beyond chance" in str(result).splitlines()[-1]


def test_perfect_score_on_few_rows_has_wide_interval():
    y = np.arange(30) % 2
    tuned = assess(make_search(), 10.0 * y[:, None], y).table.loc["tuned"]
    assert (tuned.score, tuned.high) == (1, 1)
    assert tuned.low == pytest.approx(0.9, abs=0.001)


def test_equal_fold_scores_give_nonzero_interval_width():
    folds = model_selection.StratifiedKFold(5, shuffle=True, random_state=11)
    result = assess(GridSearchCV(SVC(), {"C": [1]}), *load_iris(return_X_y=True), cv=folds)
    assert result.scores["tuned"].nunique() == 1
    assert result.table.loc["tuned", "low"] < 0.94
    assert result.table.loc["untuned", "gain_low"] < 0


def test_r2_interval_can_cross_zero():
    X, y = np.hsplit(np.random.default_rng(2).normal(size=(60, 3)), [2])
    result = assess(make_search(SVR()), X, y.ravel(), cv=3)
    assert result.scores.max(axis=None) < 0 < result.table.loc["tuned", "high"]


def test_random_labels_score_at_chance_level():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 5))
    y = np.arange(100) % 2
    search = NRGASearchCV(SVC(), random_state=0)
    table = assess(search, X, y).table
    assert table.loc["tuned", "low"] < 0.5 < table.loc["tuned", "high"]
    assert table.loc["tuned", "score"] < search.fit(X, y).best_score_
    assert not table["beyond_chance"].any()


@pytest.fixture
def row_recorder():
    """A model that records the row indices, which are the first feature, of each split."""
    splits = []

    class RowRecorder(FunctionTransformer):
        def fit(self, X, y=None):
            self.train_rows_ = X[:, 0]
            return self

        def transform(self, X):
            if not np.array_equal(X[:, 0], self.train_rows_):
                splits.append((self.train_rows_, X[:, 0]))
            return X[:, 1:]

    X = np.column_stack([np.arange(120), np.random.default_rng(0).normal(size=(120, 2))])
    model = make_pipeline(RowRecorder(), SVC())
    return SimpleNamespace(model=model, X=X, y=X[:, 1] > 0, splits=splits)


@pytest.mark.parametrize("is_routed", [False, True])
@pytest.mark.parametrize(
    "search_factory", [make_search, lambda model: GridSearchCV(model, {"svc__C": [1, 2]})]
)
def test_groups_are_disjoint_at_both_levels(row_recorder, search_factory, is_routed):
    X, y = row_recorder.X, row_recorder.y
    with sklearn.config_context(enable_metadata_routing=is_routed):
        assess(search_factory(row_recorder.model), X, y, groups=X[:, 0] % 30)
    assert len(row_recorder.splits) >= 5 * (5 + 3)
    assert not any(set(train % 30) & set(test % 30) for train, test in row_recorder.splits)


@pytest.mark.parametrize("level", ["outer", "inner"])
def test_time_order_at_one_level_applies_to_both(row_recorder, level):
    cv = {"inner": None, "outer": 3, level: model_selection.TimeSeriesSplit(3, gap=2)}
    search = make_search(row_recorder.model, cv=cv["inner"])
    result = assess(search, row_recorder.X, np.arange(120) % 2, cv=cv["outer"])
    assert len(row_recorder.splits) >= 3 * (3 + 3)
    assert all(train.max() + 2 < test.min() for train, test in row_recorder.splits)
    assert result.predictions.index.tolist() == list(range(30, 120))


def test_sample_weight_applies_to_fits_and_scores(regression):
    X, y = regression
    weights = np.arange(200) % 4
    corrupted_y = np.where(weights == 0, 1e4, y)
    model = make_pipeline(StandardScaler(), SVR())
    result = assess(make_search(model), X, corrupted_y, sample_weight=weights)
    for fold, fold_rows in result.predictions.groupby("fold"):
        expected = r2_score(
            fold_rows["true"], fold_rows["predicted"], sample_weight=weights[fold_rows.index]
        )
        assert result.scores["tuned"][fold] == pytest.approx(expected)
    assert result.table["score"].min() > -0.1
    assert result.table.loc["tuned", "score"] > 0.8
    assert len(result.figure.data[0].x) == 200


def test_assess_does_not_use_the_stored_study(binary, sqlite_url):
    search = make_search(storage=sqlite_url, study_name="user_study", refit=False)
    assess(search, *binary, cv=2)
    assert optuna.get_all_study_names(sqlite_url) == []
    assert assess(search.fit(*binary), *binary, cv=2).params.shape == (2, 2)


def test_roc_curve_is_the_mean_of_fold_curves(binary):
    result = assess(make_search(), binary[0], np.array(["<b>no", "<i>yes"])[binary[1]])
    rows = result.predictions
    fold_aucs = [
        roc_auc_score(fold_rows["true"], fold_rows["decision <i>yes"])
        for _, fold_rows in rows.groupby("fold")
    ]
    rows["decision <i>yes"] += 100 * rows["fold"]
    curve, _, confusion = result.figure.data
    assert np.trapezoid(curve.y, curve.x) == pytest.approx(np.mean(fold_aucs), abs=0.005)
    assert (curve.name.split()[1], confusion.x[0]) == ("&lt;i&gt;yes,", "&lt;b&gt;no")
    assert np.trace(confusion.text) == (rows["true"] == rows["predicted"]).sum()


def test_meta_estimators_and_input_types_are_supported(multiclass):
    X, y = multiclass
    scaled_svc = make_pipeline(StandardScaler(), SVC())
    documents = [" ".join(f"w{index}" for index in np.flatnonzero(row > 0)) for row in X]
    for model, features, labels, scoring in (
        (CalibratedClassifierCV(scaled_svc, cv=2, ensemble=False), X, y, "neg_log_loss"),
        (make_pipeline(TfidfVectorizer(), SVC()), documents, y, None),
        (SVC(), sparse.csr_array(X), y, "f1_macro"),
        (scaled_svc, pd.DataFrame(X, index=np.arange(300)[::-1]), pd.Series(y), None),
        (SVC(kernel="precomputed"), X @ X.T, y, None),
        (OneVsRestClassifier(SVC()), X, X[:, :2] > 0, None),
    ):
        result = assess(make_search(model, scoring=scoring), features, labels, cv=2)
        score = result.table["score"]
        assert score["tuned"] > score["constant"]
        has_features = np.ndim(labels) == 1 and np.shape(features) != (300, 300)
        assert np.isfinite(score["boosting"]) == has_features
        assert result.figure.data


@pytest.mark.parametrize(
    ("search", "options", "message"),
    [
        (SVC(), {}, "must be a search estimator"),
        (
            make_search(cv=model_selection.TimeSeriesSplit()),
            {"cv": model_selection.KFold()},
            "trains on rows that come after",
        ),
        (make_search(cv=[(range(100), range(100, 200))]), {}, "row indices of the full data"),
        (make_search(), {"cv": model_selection.ShuffleSplit(1)}, "at least two outer folds"),
        (
            make_search(),
            {"cv": model_selection.KFold(), "groups": np.arange(200) % 9},
            "a group in both the training",
        ),
        (
            make_search(cv=model_selection.KFold()),
            {"groups": np.arange(200) % 9},
            "search's cv has a group",
        ),
        (
            make_search(scoring="roc_auc"),
            {"cv": model_selection.LeaveOneOut()},
            "cannot score fold 0",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The groups parameter")
def test_invalid_arguments_raise_descriptive_error(binary, search, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        assess(search, *binary, **options)
