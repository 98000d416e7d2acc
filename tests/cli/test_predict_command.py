"""The `predict` command, and `load_model`, on models that `tune` saves."""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.preprocessing import FunctionTransformer

from optuna_nrga import load_model

TWO_TRIALS = ["--trials", 2]


def tune_and_load_model(run, frame, *options):
    frame.to_csv("t.csv", index=False)
    run("tune", "t.csv", "--trials", "3", "--plain-scaling", "--model", "m", *options)
    return load_model("m")


def test_columns_are_matched_by_name_or_position(run, model_path, table):
    shuffled = table[["weight", "colour", "Size cm"]].rename(columns=str.upper).assign(other=1)
    for file_name, options, frame in (
        ("a.csv", {"sep": ";", "decimal": ","}, shuffled),
        ("b.csv", {"header": False}, table),
        ("c.csv", {"header": False}, table.iloc[:1, :3]),
    ):
        frame.to_csv(file_name, index=False, **options)
        predictions = run("predict", model_path, file_name).out.splitlines()
        assert predictions == table.kind[: len(frame)].tolist()
    Path("d.csv").write_text("Size cm,colour,weight\n11,unknown,\n")
    assert run("predict", model_path, "d.csv").out in ("large\n", "small\n")
    table.drop(columns="weight").to_csv("e.csv", index=False)
    assert "no column 'weight'" in run("predict", model_path, "e.csv", status=1).err


@pytest.mark.parametrize("first_index", [0, 1])
def test_libsvm_file_is_read_with_the_training_indices(run, first_index):
    Path("train").write_text(
        "".join(f"{index % 3} {first_index + index % 3}:1\n" for index in range(30))
    )
    run("tune", "train", "--model", "m", *TWO_TRIALS)
    Path("test").write_text(f"0 {first_index + 1}:1\n0 {first_index + 1}:1 77:5\n")
    assert run("predict", "m", "test").out == "1\n1\n"


def test_labels_that_look_like_formulas_are_escaped(run):
    labels = ["=1+1", "@x", "-2", "+", "<b>a, b</b>", "007"]
    lines = [f'{index % 6 + index / 999},"{labels[index % 6]}"\n' for index in range(60)]
    Path("rows.csv").write_text("".join(["x,y\n", *lines]))
    run("tune", "rows.csv", "--model", "m", *TWO_TRIALS)
    expected = ["'=1+1", "'@x", "-2", "+", '"<b>a, b</b>"', "007"]
    assert run("predict", "m", "rows.csv").out.splitlines()[:6] == expected


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_model_file_of_each_format_version_loads(run, version):
    Path("rows.csv").write_text("colour,size\nred,3\n?,25\n")
    fixture_path = Path(__file__).parents[1] / "fixtures" / f"format-{version}.skops"
    output = run("predict", fixture_path, "rows.csv").out
    if version < 4:
        assert output == "small\nlarge\n"
    else:  # This fixture is calibrated, so probabilities are printed too.
        frame = pd.read_csv(io.StringIO(output))
        assert list(frame) == ["prediction", "P(large)", "P(small)"]
        assert frame["prediction"].tolist() == ["small", "large"]
    assert load_model(fixture_path).predict(pd.read_csv("rows.csv")).tolist() == ["small", "large"]


def test_newer_untrusted_and_truncated_model_files_are_rejected(run, csv_path, model_path):
    skops.io.dump({"nrga:format": 5}, "newer")
    skops.io.dump({"nrga:format": 1, "estimator": FunctionTransformer(shutil.rmtree)}, "untrusted")
    Path("truncated").write_bytes(Path(model_path).read_bytes()[:-50])
    for file_name, message in (
        ("newer", "format 5"),
        ("untrusted", "rmtree"),
        ("truncated", "not a model"),
    ):
        assert message in run("predict", file_name, csv_path, status=1).err


def test_headerless_file_keeps_all_rows_and_column_positions(run, table):
    table[["kind", "Size cm", "weight"]].to_csv("numbers.csv", index=False, header=False)
    run("tune", "numbers.csv", "--target", 1, "--model", "m", *TWO_TRIALS)
    Path("a.csv").write_text("8.5,3\n3,14\n")
    assert run("predict", "m", "a.csv").out == "large\nsmall\n"
    Path("b.csv").write_text("0,1.5,\n")
    error = run("predict", "m", "b.csv", status=1).err
    assert "ambiguous whether the table includes the target" in error
    table[["colour", "kind"]].to_csv("words.csv", index=False, header=False)
    run("tune", "words.csv", "--model", "m", *TWO_TRIALS)
    Path("c.csv").write_text("blue\ngrün\n")
    assert len(run("predict", "m", "c.csv").out.split()) == 2


def test_mostly_unknown_categories_warn_with_the_column_name(run, model_path, table):
    table.assign(colour=table.colour + "ish").to_csv("a.csv", index=False)
    assert "Most values of column 'colour'" in run("predict", model_path, "a.csv").err


def test_predictions_align_with_empty_input_rows(run, model_path):
    Path("a.csv").write_text("id,weight,colour,Size cm\n007,3,BLUE,4.5\n,,,\n\n=NA,3,grün,4.5\n\n")
    assert run("predict", model_path, "a.csv").out == "large\n\n\nsmall\n"
    assert (
        run("predict", model_path, "a.csv", "--keep", "id").out
        == "id,prediction\n007,large\n\n\n'=NA,small\n"
    )
    assert load_model(model_path).predict("a.csv").tolist()[:4] == ["large", None, None, "small"]


def test_headerless_categorical_column_is_not_split_at_spaces(run, table):
    table[["colour", "kind"]].assign(kind=table.colour == "blue").to_csv("a.csv", index=False)
    run("tune", "a.csv", "--model", "m", *TWO_TRIALS)
    Path("b.csv").write_text("dark red\nblue\ndark red\ndark red\n")
    assert run("predict", "m", "b.csv").out == "False\nTrue\nFalse\nFalse\n"
    assert load_model("m").predict(table).tolist() == (table.colour == "blue").tolist()


@pytest.mark.parametrize("cost_threshold", [0, np.inf], ids=["accelerated", "LIBSVM"])
@pytest.mark.parametrize("target", ["kind", "weight", "class"])
def test_load_model_matches_the_predict_command(target, cost_threshold, run, table, monkeypatch):
    table = pd.concat([table] * 30).assign(day=pd.date_range("2020-01-01", periods=1800))
    table = table.assign(**{"class": table.weight % 3 - 1})
    table[:200].to_csv("rows.csv", index=False)
    table.to_csv("all.csv", index=False)
    run("tune", "rows.csv", "--target", target, "--model", "m", *TWO_TRIALS)
    expected = pd.read_csv(io.StringIO(run("predict", "m", "all.csv").out), header=None)[0]
    monkeypatch.setattr("optuna_nrga.io.tuned_model._NUMBA_IMPORT_COST", cost_threshold)
    model = load_model("m")
    for X in (table.iloc[:, ::-1], "all.csv"):
        assert model.predict(X).tolist() == pytest.approx(expected.tolist(), abs=0.01)
    if target != "weight":
        assert model.score(table, table[target]) == np.mean(expected.to_numpy() == table[target])


def test_calibrated_model_prints_class_probabilities(run, csv_path, table):
    options = "--probabilities", "--scoring", "neg_log_loss", "--model", "m"
    run("tune", csv_path, *options, *TWO_TRIALS)
    output = pd.read_csv(io.StringIO(run("predict", "m", csv_path).out))
    assert list(output) == ["prediction", "P(large)", "P(small)"]
    assert ((output["P(large)"] > 0.5) == (output.prediction == "large")).all()
    assert (output.prediction == table.kind).mean() > 0.9
    np.testing.assert_allclose(load_model("m").predict_proba(table), output.iloc[:, 1:], atol=1e-6)


def test_free_text_is_encoded_as_word_features(run):
    rng = np.random.default_rng(0)

    def make_note(label):
        noise_words = rng.integers(9, 200, 8)
        class_words = rng.integers(3 * label, 3 * label + 3, 2)
        return " ".join(f"w{word}" for word in [*noise_words, *class_words])

    y = np.arange(150) % 3
    notes = [make_note(label) for label in y]
    pd.DataFrame({"note": notes, "size": 1.5, "kind": y}).to_csv("a.csv", index=False)
    assert run("tune", "a.csv", "--json", "--model", "m").json["best_score"] > 0.9
    assert load_model("m").predict(pd.DataFrame({"note": ["w7 w8", None], "size": 1}))[0] == 2


def test_extra_column_does_not_shift_positional_matching(run, table):
    table[["Size cm", "weight", "kind"]].to_csv("a.csv", index=False, header=False)
    run("tune", "a.csv", "--model", "m", *TWO_TRIALS)
    Path("b.csv").write_text("id,size,weight\n1,8.5,13\n2,3,14\n")
    assert run("predict", "m", "b.csv", "--keep", "id").out == "id,prediction\n1,large\n2,small\n"
    assert "column 3 should be the target" in run("predict", "m", "b.csv", status=1).err


def test_score_reads_the_target_column_and_rejects_unknown_labels(run, model_path, table):
    model = load_model(model_path)
    assert model.score("rows.csv") == model.score(table, table.kind) > 0.9
    with pytest.raises(ValueError, match="not one of the classes"):
        model.score(table, np.arange(60) % 2)


def test_category_none_is_restored_from_a_pandas_missing_value(run):
    Path("a.csv").write_text("pain,y\n" + "None,no\nMild,yes\nSevere,yes\n" * 20)
    run("tune", "a.csv", "--model", "m", *TWO_TRIALS)
    assert load_model("m").score(pd.read_csv("a.csv")) == 1


@pytest.mark.parametrize("categories", [("3.1", "3.10"), ("010", "0010"), ("None", "")])
def test_frame_with_categories_merged_by_pandas_is_rejected(categories, run):
    frame = pd.DataFrame({"code": categories * 30, "x": np.arange(60) % 7, "y": ["a", "b"] * 30})
    model = tune_and_load_model(run, frame, "--categorical", "code")
    assert model.score("t.csv") == model.score(frame) == 1
    with pytest.raises(ValueError, match=r"Column 'code'.*file's path"):
        model.score(pd.read_csv("t.csv"))


def test_arff_nominal_values_na_and_null_are_not_missing(run):
    rows = "".join(f"{index % 3},{['NA', 'EU', 'null'][index % 3]}\n" for index in range(60))
    header = "@relation r\n@attribute a numeric\n@attribute region {NA,EU,null}\n@data\n"
    Path("t.arff").write_text(header + rows)
    run("tune", "t.arff", "--trials", "2", "--model", "m")
    assert set(load_model("m").predict("t.arff")) == {"NA", "EU", "null"}


def test_predictions_are_utf8_in_any_code_page(run):
    tune_and_load_model(run, pd.DataFrame({"x": [0.1, 0.9] * 30, "y": ["Łódź", "Köln"] * 30}))
    command = [sys.executable, "-m", "optuna_nrga", "predict", "m", "t.csv"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert output.decode().split()[:2] == ["Łódź", "Köln"]


def test_predict_accepts_the_training_separator_or_another(run):
    rows = [f'{index}.5   {index % 4}   {9 * index}\t"model {index % 3}"\n' for index in range(40)]
    Path("t.data").write_text("use   parts   size   name\n" + "".join(rows))
    run("tune", "t.data", "--target", "1", "--trials", "1", "--sep", "space", "--model", "m")
    pd.read_csv("t.data", sep=r"\s+").to_csv("t.csv", index=False)
    assert run("predict", "m", "t.data").out == run("predict", "m", "t.csv").out
