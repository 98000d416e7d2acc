"""Storages that are read-only, full or unavailable, and passwords in storage URLs."""

import itertools
import logging
import os
import pickle
import resource
import signal
import sys
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import sqlalchemy
from optuna.exceptions import StorageInternalError
from optuna.trial import TrialState
from sklearn.base import clone
from sklearn.svm import SVC

from optuna_nrga import NRGASearchCV, inner_study
from optuna_nrga.model_selection.evaluation.fold_evaluators import KernelFold
from optuna_nrga.storage.connection import hide_password


@pytest.fixture
def fit_search(binary):
    """A function that fits a search, and calls `inject_fault` during the third outer trial."""

    def fit_with_fault(storage, inject_fault=lambda: None):
        call_counter = itertools.count(1)
        original_score = KernelFold.score

        def score_with_fault(*args):
            if next(call_counter) == 2 * (2 * 3 + 2):  # Each evaluation has two folds.
                inject_fault()
            return original_score(*args)

        options = {"n_trials": 4, "n_inner_trials": 3, "cv": 2, "study_name": "s", "racing": False}
        with mock.patch.object(KernelFold, "score", score_with_fault):
            return NRGASearchCV(SVC(), storage=storage, **options).fit(*binary)

    return fit_with_fault


def assert_search_complete(search, preserved_count):
    complete_trials = search.study_.get_trials(states=[TrialState.COMPLETE])
    assert [trial.number for trial in complete_trials][:preserved_count] == [
        *range(preserved_count)
    ]
    assert [len(inner_study(search.study_, trial).trials) for trial in complete_trials] == [3] * 4


@contextmanager
def limit_file_size():
    """Yield a function that sets the maximum file size, to simulate a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_search_resumes_after_journal_write_fails_on_full_disk(fit_search, journal_path, tmp_path):
    def get_journal_size():
        return (tmp_path / "studies.log").stat().st_size

    with (
        pytest.raises(StorageInternalError, match="File too large"),
        limit_file_size() as set_limit,
    ):
        fit_search(journal_path, lambda: set_limit(get_journal_size() + 50))
    assert_search_complete(fit_search(journal_path), 2)


def test_search_resumes_after_sqlite_write_fails_on_full_disk(fit_search, sqlite_url):
    message = r"studies\.db failed: .*disk"
    with pytest.raises(StorageInternalError, match=message), limit_file_size() as set_limit:
        fit_search(sqlite_url, lambda: set_limit(4000))
    assert_search_complete(fit_search(sqlite_url), 2)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_read_only_sqlite_file_raises_storage_error(fit_search, sqlite_url, tmp_path):
    with pytest.raises(SystemExit):
        fit_search(sqlite_url, sys.exit)
    with pytest.raises(StorageInternalError, match="readonly database"):
        fit_search(f"sqlite:///file:{tmp_path}/studies.db?mode=ro&uri=true")
    assert_search_complete(fit_search(sqlite_url), 2)


def test_search_resumes_after_journal_directory_is_restored(fit_search, tmp_path):
    directory = tmp_path / "original"
    moved_directory = tmp_path / "moved"
    directory.mkdir()
    with pytest.raises(StorageInternalError, match="No such file"):
        fit_search(directory / "s.log", lambda: directory.rename(moved_directory))
    assert_search_complete(fit_search(moved_directory.rename(directory) / "s.log"), 2)


@pytest.mark.parametrize(
    ("fault_clause", "repair_clause", "cause"),
    [
        ("ALLOW_CONNECTIONS false", "ALLOW_CONNECTIONS true", "connection"),
        ("SET default_transaction_read_only = on", "RESET ALL", "connection|read-only"),
    ],
)
def test_search_resumes_after_postgres_is_unavailable_or_read_only(
    fit_search, postgres_url, fault_clause, repair_clause, cause, caplog
):
    url = sqlalchemy.make_url(postgres_url)
    admin_engine = sqlalchemy.create_engine(
        url.set(database="postgres"), isolation_level="AUTOCOMMIT"
    )

    def alter_database(clause):
        with admin_engine.connect() as connection:
            connection.exec_driver_sql(f"ALTER DATABASE {url.database} {clause}")
            connection.exec_driver_sql(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
                f"WHERE datname = '{url.database}'"
            )

    for inject_fault in (lambda: alter_database(fault_clause), lambda: None):
        with pytest.raises(StorageInternalError, match=cause) as error_info:
            fit_search(postgres_url, inject_fault)
        reported_text = "".join(traceback.format_exception(error_info.value)) + caplog.text
        assert not url.password or url.password not in reported_text
    alter_database(repair_clause)
    assert_search_complete(fit_search(postgres_url), 2)


def test_password_is_absent_from_logs_reprs_pickles_and_errors(
    postgres_url, binary, caplog, capfd, monkeypatch
):
    password = sqlalchemy.make_url(postgres_url).password
    if not password:
        pytest.skip("needs a password in NRGA_POSTGRES")
    monkeypatch.setattr(logging.getLogger("optuna"), "propagate", True)
    caplog.set_level(logging.DEBUG, "optuna")
    search = clone(NRGASearchCV(SVC(), n_trials=2, storage=postgres_url, verbose=1)).fit(*binary)
    study = search.study_
    outputs = [search, search.get_params(), study.user_attrs, study.trials, pickle.dumps(search)]
    outputs += [search._repr_html_(), caplog.text, capfd.readouterr()]
    assert password not in repr(outputs)
    with pytest.raises(StorageInternalError, match="password authentication failed") as error_info:
        search.set_params(storage=postgres_url.replace(password, "not-" + password)).fit(*binary)
    assert password not in "".join(traceback.format_exception(error_info.value))


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://user:hunter2@host/db",
        "postgresql://user:hun@ter2/@host:5432/db",
        "postgresql://host/db?password=hunter2&sslmode=require",
        "mssql+pyodbc:///?odbc_connect=UID%3Duser%3BPWD%3Dhunter2",
        "postgresql://me@example.com:hunter2@host/db",
        "postgres:/user:hunter2@host",
    ],
)
def test_password_is_masked_in_every_url_position(url):
    assert "ter2" not in hide_password(url) + repr(NRGASearchCV(SVC(), storage=url))


@pytest.mark.parametrize(
    "url", ["nosuch://user:hunter2@/db", "sqlite://user:hunter2@/db", "sqlite:/user:hunter2@/db"]
)
def test_invalid_url_error_omits_password(url, binary):
    with pytest.raises(StorageInternalError) as error_info:
        NRGASearchCV(SVC(), storage=url).fit(*binary)
    assert "hunter2" not in str(error_info.value)
    assert error_info.value.__suppress_context__


def test_file_error_in_user_code_is_not_a_storage_error(binary, journal_path):
    search = NRGASearchCV(
        SVC(), scoring=lambda *_: Path("user_file").read_text(), storage=journal_path
    )
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(ValueError, match=r"FileNotFound.*user_file"),
    ):
        search.fit(*binary)


def test_windows_path_opens_journal_without_symlink_lock(tmp_path, monkeypatch, binary):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(os, "symlink")
    Path("C:/studies").mkdir(parents=True)
    NRGASearchCV(SVC(), n_trials=1, storage="C:/studies/s.log").fit(*binary)
    assert Path("C:/studies/s.log").stat().st_size
