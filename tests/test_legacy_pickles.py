"""Pickles of release 0.3 load, and current pickles name only public classes."""

import io
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import legacy_inputs
import numpy as np
import optuna
import pandas as pd
import pytest
from sklearn import svm
from sklearn.base import clone

import optuna_nrga

FIXTURES = Path(__file__).parent / "fixtures"
with zipfile.ZipFile(FIXTURES / "pickles-0.3.zip") as archive:
    PICKLES = {name: archive.read(name) for name in archive.namelist()}
X, y = legacy_inputs.make_rows(90)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


@pytest.mark.parametrize("name", ["SVC", "SVR", "NuSVC", "NuSVR", "OneClassSVM", "grid", "search"])
def test_estimator_predicts_and_can_be_refitted(name):
    model = pickle.loads(PICKLES[name])
    refitted = clone(model).fit(X, y)
    if name == "search":  # The trials of a seeded search differ between releases.
        refitted = clone(model.best_estimator_).fit(X, y)
    np.testing.assert_allclose(model.predict(X), refitted.predict(X), atol=0.01)


def test_search_keeps_its_study_and_summary():
    search = pickle.loads(PICKLES["search"])
    assert search.study_.best_value == search.best_score_
    assert search.summary().parts["Data"] == "90 rows, 2 features, 2 classes"


def test_password_stays_hidden():
    search = pickle.loads(PICKLES["secret_search"])
    assert "secret" in search.storage
    assert "secret" not in repr(search)


@pytest.mark.parametrize(
    ("name", "make_sampler"),
    [
        ("sampler", lambda: optuna_nrga.NRGASampler(seed=0, inner_params=["C"], population_size=4)),
        ("paper_sampler", lambda: optuna_nrga.NRGASampler.paper(seed=0)),
    ],
)
def test_sampler_keeps_its_settings(name, make_sampler):
    def sample_params(sampler):
        study = optuna.create_study(sampler=sampler)
        study.optimize(lambda t: t.suggest_float("gamma", 0, 1) + t.suggest_float("C", 0, 1), 12)
        return [trial.params for trial in study.trials]

    assert sample_params(pickle.loads(PICKLES[name])) == sample_params(make_sampler())


def test_nested_study_resumes():
    study = pickle.loads(PICKLES["nested_study"])
    study.optimize(optuna_nrga.SVMObjective(X, y), 1)
    assert len(optuna_nrga.inner_study(study, 2).trials) > 0


def test_finished_study_is_not_refused(tmp_path):
    storage = shutil.copy(FIXTURES / "folds-0.3.log", tmp_path)
    sampler = optuna_nrga.NRGASampler(seed=0, population_size=4)
    options = {"storage": storage, "study_name": "finished", "n_trials": 2, "sampler": sampler}
    assert len(optuna_nrga.NRGASearchCV(svm.SVC(), **options).fit(X, y).study_.trials) == 2


def test_pickle_loads_before_the_package_is_imported():
    code = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer)).__name__)"
    output = subprocess.check_output([sys.executable, "-c", code], input=PICKLES["sampler"])
    assert output.strip() == b"NRGASampler"


@pytest.mark.parametrize("name", PICKLES)
def test_current_pickle_names_only_public_classes(name):
    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("optuna_nrga"):
                classes.add((module, name))
            return super().find_class(module, name)

    classes = set()
    RecordingUnpickler(io.BytesIO(pickle.dumps(pickle.loads(PICKLES[name])))).load()
    assert classes
    assert classes <= {("optuna_nrga", name) for name in optuna_nrga.__all__}


def test_saved_model_predicts():
    table = pd.DataFrame({"colour": ["red", "red"], "size": [3, 25]})
    assert pickle.loads(PICKLES["saved_model"]).predict(table).tolist() == ["small", "large"]
