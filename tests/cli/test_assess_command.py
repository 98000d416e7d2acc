"""The `assess` command, and `--time-order`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest


def test_predictions_have_the_labels_and_row_numbers_of_the_file(run, table):
    table["kind"] = table["kind"].replace("large", "=large").mask(table.index == 3)
    table.to_csv("t.csv", index=False)
    output_options = "--predictions", "p.csv", "--figure", "f.html"
    result = run("assess", "t.csv", "--trials", 2, "--json", *output_options).json
    assert list(result) == ["tuned", "untuned", "boosting", "constant"]
    predictions = pd.read_csv("p.csv", index_col="row")
    expected_labels = table["kind"].dropna().replace("=large", "'=large")
    assert predictions["true"].tolist() == expected_labels.tolist()
    assert predictions.index.tolist() == [number for number in range(1, 61) if number != 4]
    is_correct = predictions["true"] == predictions["predicted"]
    expected_score = is_correct.groupby(predictions["fold"]).mean().mean()
    assert result["tuned"]["score"] == pytest.approx(expected_score)
    assert '"name":"class small' in Path("f.html").read_text()
    assert {path.name for path in Path().iterdir()} == {"t.csv", "p.csv", "f.html"}


@pytest.fixture
def random_walk(tmp_path):
    """A random-walk target, and a feature that encodes time. Only shuffled folds can exploit it."""
    rng = np.random.default_rng(0)
    days = np.arange(240)
    table = pd.DataFrame({"day": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")})
    table = table.assign(number=days, age=days + 0.5, level=rng.normal(size=240).cumsum())
    table.to_csv(tmp_path / "sorted.csv", index=False)
    table = table.sample(frac=1, random_state=0)
    table.to_csv(tmp_path / "shuffled.csv", index=False)
    return table


@pytest.mark.parametrize(("time_column", "dropped_column"), [("day", "number"), ("number", "day")])
def test_time_order_trains_only_on_earlier_rows(run, random_walk, time_column, dropped_column):
    options = "--drop", dropped_column, "--trials", 2, "--json"
    assert run("tune", "shuffled.csv", *options).json["best_score"] > 0.65
    options += "--time-order", time_column
    scores = [
        run("tune", name, *options).json["best_score"] for name in ("shuffled.csv", "sorted.csv")
    ]
    assert scores[0] == scores[1] < 0.3
    result = run("assess", "shuffled.csv", *options, "--predictions", "p").json
    assert result["tuned"]["score"] < 0.3
    predictions = pd.read_csv("p")
    days = random_walk["number"].to_numpy()[predictions["row"] - 1]
    assert (days // 40 - 1 == predictions["fold"]).all()


def test_time_ordered_folds_keep_rows_of_equal_time_together(run, table):
    table.assign(month=table.index // 9).to_csv("t.csv", index=False)
    options = "--target=kind", "--time-order=month", "--plain-scaling", "--trials=1"
    run("assess", "t.csv", *options, "--predictions=p")
    predictions = pd.read_csv("p")
    assert predictions["fold"].tolist() == ((predictions["row"] - 1) // 9 - 2).tolist()


def test_time_order_rejects_missing_times_text_and_groups(run, table):
    table.assign(weight=table["weight"].mask(table.index == 5)).to_csv("t.csv", index=False)
    for options, message in (
        (["weight"], "row 7: --time-order needs a time"),
        (["colour"], "takes dates or numbers"),
        (["weight", "--groups", "colour"], "not both"),
    ):
        assert message in run("tune", "t.csv", "--time-order", *options, status=1).err


def test_class_absent_from_the_first_training_fold_is_named(run, table):
    labels = np.where((table.index > 8) & (table.index % 2 == 1), "fraud", "ok")
    table.assign(day=table.index, kind=labels).to_csv("t.csv", index=False)
    err = run("assess", "t.csv", "--target=kind", "--time-order=day", "--scoring=f1", status=1).err
    assert "The positive class is 'fraud'" in err
    assert "search of outer fold 0: Fold 0 trains on one class only: it lacks class 'fraud'" in err
