"""The `tune` command: its report, study names, options and exports."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
import skops.io

STORAGE = "sqlite:///optuna-nrga.db"
TWO_TRIALS = ["--trials", 2]


def test_report_describes_the_file_and_the_best_trial(run, csv_path):
    result = run("tune", csv_path, "--test", csv_path, *TWO_TRIALS)
    for expected_text in (
        "Read 60 rows",
        "Target: kind; classification",
        "Numeric columns (2): Size cm, weight",
        "Categorical columns (1): colour",
        "2/2",
        "best score",
        f"optuna-dashboard {STORAGE}",
    ):
        assert expected_text in result.err
    titles = [line.split(":")[0] for line in result.out.splitlines()]
    assert titles[:4] == ["Best parameters", "Best preprocessing", "CV accuracy", "Test accuracy"]
    assert titles[4:] == ["Candidates", "Stopped", "Gain"]


def test_study_is_resumed_unless_data_or_scoring_options_change(run, csv_path, table):
    def run_tune(*options):
        return run("tune", csv_path, "--json", "--trials", 1, *options).json

    first_result = run_tune()
    assert (sorted(first_result["best_params"]), first_result["test_score"]) == (
        ["C", "gamma"],
        None,
    )
    assert run_tune() == first_result
    assert run_tune("--trials", 2)["study_name"] == first_result["study_name"]
    assert (
        len(optuna.load_study(study_name=first_result["study_name"], storage=STORAGE).trials) == 2
    )
    option_changes = [["--seed", 1], ["--folds", 3], ["--scoring", "f1"], ["--drop", "colour"]]
    option_changes += [
        ["--C", "1:9"],
        ["--class-weight", "balanced"],
        ["--class-weight", "small=2"],
    ]
    option_changes += [["--groups", "weight"], ["--kernel", "linear", "poly"], ["--plain-scaling"]]
    study_names = [
        first_result["study_name"],
        *(run_tune(*options)["study_name"] for options in option_changes),
    ]
    table[1:].to_csv(csv_path, index=False)
    assert len({*study_names, run_tune()["study_name"]}) == len(option_changes) + 2


def test_continuous_target_is_tuned_as_regression(run, csv_path, table):
    result = run("tune", csv_path, "--target", "size cm", "--model", "m", "--json", *TWO_TRIALS)
    assert "epsilon" in result.json["best_params"]
    predictions = np.array(run("predict", "m", csv_path).out.split(), float)
    assert np.corrcoef(predictions, table["Size cm"])[0, 1] > 0.7


def test_failed_save_preserves_the_existing_model_file(run, csv_path, model_path, monkeypatch):
    def write_partially_and_raise(content, path, **_):
        path.write_text("partial content")
        raise OSError("No space left on device")

    original_bytes = Path(model_path).read_bytes()
    monkeypatch.setattr(skops.io, "dump", write_partially_and_raise)
    assert (
        "No space left" in run("tune", csv_path, "--model", model_path, *TWO_TRIALS, status=1).err
    )
    assert Path(model_path).read_bytes() == original_bytes
    assert sorted(path.name for path in Path().iterdir()) == ["m", "optuna-nrga.db", "rows.csv"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--target", "age"], "no column 'age'. Its columns: Size cm, colour"),
        (["--target", "kind", "--drop", "kind"], "cannot be dropped"),
        (["--test", "missing.csv"], "missing.csv"),
        (["--model", "rows.csv"], "would overwrite"),
        (["--model", "missing/output"], "Cannot write"),
        (["--scoring", "acuracy"], "acuracy"),
        (["--folds", 99], "99"),
        (["--C", "0:1"], "--C must be positive"),
        (["--degree", 2], "--degree"),
        (["--class-weight", "huge=2"], "huge=2"),
        (["--memory", "1K"], "needs at least"),
        (["--timeout", -1], "timeout"),
        (["--export-libsvm", "out"], "numeric data"),
        (["--storage", "sqlite:///missing/output.db"], "unable to open"),
        (["--storage", "sqlite:///rows.csv"], "not a database"),
        (["--task", "regression"], "Column 'kind', row 2"),
    ],
    ids=str,
)
def test_invalid_option_exits_with_message_and_no_output(run, csv_path, options, expected_message):
    original_bytes = Path(csv_path).read_bytes()
    result = run("tune", csv_path, "--json", *options, status=1)
    assert expected_message in result.err.partition("optuna-nrga: ")[2]
    assert (result.out, Path(csv_path).read_bytes()) == ("", original_bytes)


def test_result_is_printed_when_the_test_file_cannot_be_scored(run, csv_path, table):
    table.assign(kind=["other", *table.kind[1:]]).to_csv("a.csv", index=False)
    result = run("tune", csv_path, "--test", "a.csv", "--scoring", "f1", *TWO_TRIALS, status=1)
    assert "CV f1" in result.out
    assert "optuna-nrga: a.csv" in result.err


def test_several_kernels_are_compared_in_a_table(run, csv_path):
    lines = run("tune", csv_path, "--kernel", "rbf", "linear", "--plain-scaling").out.splitlines()
    assert sorted(line.split()[0] for line in lines[-3:-1]) == ["linear", "rbf"]
    assert lines[-1].startswith("No significant difference: ")


@pytest.mark.slow
def test_libsvm_export_excludes_quantile_scaling(run):
    X = np.random.default_rng(0).normal(size=(200, 2))
    frame = pd.DataFrame(np.exp(9 * X)).add_prefix("x").assign(y=X.prod(axis=1) > 0)
    frame.to_csv("a.csv", index=False)
    assert run("tune", "a.csv", "--json").json["preprocessing"]["scaling"] == "quantile"
    result = run("tune", "a.csv", "--json", "--export-libsvm", "out").json
    assert result["preprocessing"]["scaling"] != "quantile"
    assert Path("out.range").exists()


def test_svmguide1_export_matches_svm_predict(run, public_data):
    test_path = public_data / "svmguide1.t"
    options = ["--test", test_path, "--model", "m", "--export-libsvm", "out", "--json"]
    assert run("tune", public_data / "svmguide1", *options).json["test_score"] >= 0.965
    if not shutil.which("svm-predict"):
        pytest.skip("needs svm-scale and svm-predict (libsvm-tools)")
    with open("scaled", "w") as scaled_file:
        subprocess.run(["svm-scale", "-r", "out.range", test_path], stdout=scaled_file, check=True)
    subprocess.run(["svm-predict", "scaled", "out.model", "libsvm_predictions"], check=True)
    predictions = np.array(run("predict", "m", test_path).out.split())
    assert np.mean(predictions == Path("libsvm_predictions").read_text().split()) >= 0.999


@pytest.mark.parametrize(
    ("file_name", "options", "min_score"),
    [
        ("svmguide2", [], 0.84),
        ("svmguide3", TWO_TRIALS, 0.8),
        ("heart_scale", TWO_TRIALS, 0.8),
        ("haberman.csv", TWO_TRIALS, 0.72),
        ("winequality-red.csv", TWO_TRIALS, 0.57),
        ("wisc_bc_data.csv", ["--target", "diagnosis", "--drop", "id", *TWO_TRIALS], 0.96),
        pytest.param(
            "adult-test.csv",
            ["--C", 1, "--gamma", 0.05, "--folds", 2],
            0.84,
            marks=pytest.mark.slow,
        ),
        ("credit.a.arff", TWO_TRIALS, 0.84),
        ("credit.g.arff", TWO_TRIALS, 0.73),
    ],
)
def test_public_data_set_reaches_minimum_score(run, public_data, file_name, options, min_score):
    assert run("tune", public_data / file_name, "--json", *options).json["best_score"] >= min_score


def test_report_has_zero_gain_and_names_a_class_that_is_never_predicted(run, table):
    table.assign(kind=np.where(table.index % 12, "common", "rare")).to_csv("t.csv", index=False)
    out = run("tune", "t.csv", "--C", 1, "--trials", 1).out
    assert "Gain: 0 over the untuned SVM" in out
    assert "never predicts 'rare'" in out
