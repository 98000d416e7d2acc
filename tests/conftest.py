import gc
import json
import os
import secrets
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import optuna
import pandas as pd
import pytest
import sqlalchemy
from sklearn.datasets import make_classification, make_regression

from optuna_nrga.cli.main import main

optuna.logging.set_verbosity(optuna.logging.WARNING)


@pytest.fixture
def public_data():
    """The directory of the public data sets that docs/benchmarks.md lists."""
    if "NRGA_DATA" not in os.environ:
        pytest.skip("needs the public data sets: set NRGA_DATA to their directory")
    return Path(os.environ["NRGA_DATA"])


@pytest.fixture
def binary():
    return make_classification(200, 6, n_informative=4, flip_y=0.1, random_state=0)


@pytest.fixture
def multiclass():
    return make_classification(
        300, 8, n_informative=5, n_classes=4, weights=[0.4, 0.3, 0.2, 0.1], random_state=0
    )


@pytest.fixture
def regression():
    X, y = make_regression(200, 4, noise=20, random_state=0)
    return X, y + 40 * X[:, 0] ** 2


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path / 'studies.db'}"


@pytest.fixture
def journal_path(tmp_path):
    return str(tmp_path / "studies.log")


@pytest.fixture
def postgres_url():
    """A new database on the server that NRGA_POSTGRES names."""
    if "NRGA_POSTGRES" not in os.environ:
        pytest.skip("needs PostgreSQL: set NRGA_POSTGRES to the URL of a server")
    server = sqlalchemy.create_engine(os.environ["NRGA_POSTGRES"], isolation_level="AUTOCOMMIT")
    database_name = f"nrga_{secrets.token_hex(4)}"
    with server.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {database_name}")
        yield server.url.set(database=database_name).render_as_string(hide_password=False)
        connection.exec_driver_sql(f"DROP DATABASE {database_name} WITH (FORCE)")
    server.dispose()
    # Optuna never closes its connections. Collect them now, or they warn in another test.
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        gc.collect()


@pytest.fixture(params=["sqlite_url", "journal_path", "postgres_url"])
def any_storage(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def browser():
    """Headless Chromium that can resolve only 127.0.0.1."""
    executable_path = shutil.which("chromium")
    if not executable_path:
        pytest.skip("needs chromium on PATH")
    flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=flags)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """A function that runs `optuna-nrga` in an empty directory and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        exit_status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert exit_status == status, err
        parsed_output = json.loads(out) if "--json" in arguments and not status else None
        return SimpleNamespace(out=out, err=err, json=parsed_output)

    return run_command


@pytest.fixture
def table():
    """A data frame with numeric and categorical features, and the target `kind`."""
    rng = np.random.default_rng(0)
    size = rng.normal(5, 2, 60).round(2)
    colour = rng.choice(["dark red", "blue", "grün"], 60)
    labels = np.where(size + 2 * (colour == "blue") > 5.5, "large", "small")
    weight = rng.integers(1, 30, 60)
    return pd.DataFrame({"Size cm": size, "colour": colour, "weight": weight, "kind": labels})
