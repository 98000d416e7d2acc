"""The positive class, the decision threshold and the calibration of rare classes."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import get_scorer, make_scorer, recall_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from optuna_nrga import BlockKFold, as_sklearn, load_model

FIXED_SVM_OPTIONS = "--plain-scaling", "--C", 1, "--gamma", 0.1


@pytest.fixture
def patients(tmp_path):
    rng = np.random.default_rng(0)
    has_cancer = rng.random(300) < 0.12
    table = pd.DataFrame(rng.normal(size=(300, 2)) + 1.2 * has_cancer[:, None], columns=["a", "b"])
    table = table.round(3).assign(diagnosis=np.where(has_cancer, "cancer", "normal"))
    table.to_csv(tmp_path / "patients.csv", index=False)
    return table


@pytest.mark.parametrize("metric", ["f1", "recall", "average_precision", "jaccard"])
@pytest.mark.parametrize(
    ("options", "positive"), [((), "cancer"), (("--positive=normal",), "normal")]
)
def test_binary_metric_uses_the_minority_class_by_default(run, patients, metric, options, positive):
    result = run(
        "tune", "patients.csv", *FIXED_SVM_OPTIONS, "--scoring", metric, *options, "--json"
    )
    model = make_pipeline(StandardScaler(), SVC(gamma=0.1))
    X, y = patients[["a", "b"]], patients["diagnosis"] == positive
    expected = cross_val_score(model, X, y, cv=BlockKFold(), scoring=get_scorer(metric)).mean()
    assert result.json["best_score"] == pytest.approx(expected, abs=2e-3)
    assert result.json["scoring"] == metric
    assert f"The positive class is {positive!r}" in result.err


def test_each_positive_class_has_its_own_study(run, patients):
    command = "tune", "patients.csv", *FIXED_SVM_OPTIONS, "--scoring=f1", "--json", "--positive"
    assert run(*command, "cancer").json["study_name"] != run(*command, "normal").json["study_name"]


def test_fixed_threshold_is_applied_in_the_search_and_saved(run, patients):
    options = "--probabilities", "--threshold", 0.1, "--scoring=recall", "--model=m", "--json"
    result = run("tune", "patients.csv", *FIXED_SVM_OPTIONS, *options).json
    model = load_model("m")
    is_above = model.predict_proba(patients)[:, 0] >= 0.1
    np.testing.assert_array_equal(model.predict(patients) == "cancer", is_above)
    scorer = make_scorer(recall_score, pos_label=0)
    X, y = patients[["a", "b"]].to_numpy(), (patients["diagnosis"] == "normal").astype(int)
    expected = cross_val_score(model.pipeline, X, y, cv=BlockKFold(), scoring=scorer).mean()
    assert (result["threshold"], result["best_score"]) == (0.1, pytest.approx(expected))
    assert "BlockKFold" not in repr(as_sklearn(model))


@pytest.mark.parametrize("metric", ["f1", "balanced_accuracy"])
@pytest.mark.parametrize("options", [(), ("--probabilities",), ("--probabilities", "--groups=id")])
def test_tuned_threshold_recalls_the_minority_class(run, patients, metric, options):
    patients.insert(0, "id", patients.index // 3)
    patients.to_csv("patients.csv", index=False)
    if "--groups=id" not in options:
        options += ("--drop=id",)
    run("tune", "patients.csv", *FIXED_SVM_OPTIONS, *options, "--threshold", metric, "--model=m")
    predicted = pd.Series(load_model("m").predict(patients))
    recalls = (predicted == patients["diagnosis"]).groupby(patients["diagnosis"]).mean()
    assert recalls["cancer"] > 0.45
    assert recalls["normal"] > 0.6


def test_assess_tunes_the_threshold_in_each_fold(run, patients):
    options = "--scoring=balanced_accuracy", "--folds=3", "--json"
    scores = run(
        "assess", "patients.csv", *FIXED_SVM_OPTIONS, *options, "--threshold=balanced_accuracy"
    ).json
    assert scores["tuned"]["score"] > scores["untuned"]["score"] + 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--positive=flu"], "--positive must be one of ['cancer', 'normal'], not 'flu'"),
        (["--threshold=roc_auc"], "a metric of predicted classes"),
        (["--threshold=nan"], "a metric of predicted classes"),
        (["--threshold=2", "--probabilities"], "between 0 and 1, not 2"),
        (["--threshold=0", "--export-libsvm=x"], "cannot be combined with --threshold"),
        (["--threshold=0", "--target=a"], "need 2 classes"),
    ],
)
def test_invalid_option_is_named(run, patients, options, message):
    assert message in run("tune", "patients.csv", *options, status=1).err


@pytest.mark.parametrize("command", ["tune", "assess"])
def test_class_too_rare_to_calibrate_is_named(run, patients, command):
    patients.loc[:2, "diagnosis"] = "unclear"
    patients.to_csv("patients.csv", index=False)
    error = run(command, "patients.csv", "--probabilities", status=1).err
    assert "Class 'unclear' is too rare to calibrate" in error
