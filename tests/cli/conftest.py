import pytest


@pytest.fixture
def csv_path(table, tmp_path):
    """The relative path of `table` as a CSV file."""
    table.to_csv(tmp_path / "rows.csv", index=False)
    return "rows.csv"


@pytest.fixture
def model_path(run, csv_path):
    """The relative path of a model that is tuned on `csv_path`."""
    run("tune", csv_path, "--model", "m", "--C", 100, "--gamma", 0.3)
    return "m"
