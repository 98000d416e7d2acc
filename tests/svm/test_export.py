"""Exported models, evaluated by LIBSVM's command-line tools."""

import shutil
import subprocess

import numpy as np
import pytest
from scipy import sparse
from sklearn import preprocessing
from sklearn.datasets import dump_svmlight_file
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, SVR, NuSVC, NuSVR, OneClassSVM

from optuna_nrga import AutoScaler, export_libsvm


@pytest.fixture
def predict_with_libsvm(tmp_path):
    if not shutil.which("svm-predict"):
        pytest.skip("needs svm-scale and svm-predict (libsvm-tools)")

    def export_and_predict(model, X, **options):
        export_libsvm(model, tmp_path / "model", tmp_path / "range", **options)
        dump_svmlight_file(X, np.zeros(len(X)), str(tmp_path / "rows"), zero_based=False)
        script = "svm-scale -r range rows > scaled && svm-predict scaled model out"
        subprocess.run(script, shell=True, cwd=tmp_path, check=True, capture_output=True)
        return np.loadtxt(tmp_path / "out")

    return export_and_predict


@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "sigmoid"])
@pytest.mark.parametrize("dataset_name", ["binary", "multiclass", "regression"])
def test_libsvm_predictions_match_model(kernel, dataset_name, request, predict_with_libsvm):
    X, y = request.getfixturevalue(dataset_name)
    svm = (SVR if dataset_name == "regression" else SVC)(kernel=kernel, coef0=0.5, degree=2)
    X, y = 3 * X + 7, 5 * y - 2
    model = make_pipeline(preprocessing.StandardScaler(), svm).fit(X, y)
    assert predict_with_libsvm(model, X) == pytest.approx(model.predict(X), abs=0.01)


@pytest.mark.parametrize("scaler_name", ["MinMaxScaler", "MaxAbsScaler", "RobustScaler"])
def test_chained_scalers_export_to_one_range_file(scaler_name, regression, predict_with_libsvm):
    X, y = regression
    X[:, 1] = 4.0
    model = make_pipeline(
        preprocessing.StandardScaler(), getattr(preprocessing, scaler_name)(), SVR(C=99)
    )
    model.fit(X, y)
    assert predict_with_libsvm(model, X) == pytest.approx(model.predict(X), abs=0.01)


def test_auto_scaler_with_feature_weights_and_boolean_column_exports(
    regression, predict_with_libsvm
):
    X, y = regression
    X[:, 1] = X[:, 1] > 0
    model = make_pipeline(AutoScaler("minmax", 1.0), SVR(C=99)).fit(X, y)
    assert predict_with_libsvm(model, X) == pytest.approx(model.predict(X), abs=0.01)


def test_large_feature_offset_preserves_predictions(predict_with_libsvm):
    seconds = np.random.default_rng(0).uniform(0, 600, 300).round(3)
    X, y = (1.7e9 + seconds)[:, None], (seconds // 70 % 2).astype(int)
    model = SVC(C=100, gamma=1e-3).fit(X, y)
    assert np.array_equal(predict_with_libsvm(model, X), model.predict(X))


def test_sparse_model_with_string_classes_exports_only_with_labels(multiclass, predict_with_libsvm):
    X, class_codes = multiclass
    X = np.maximum(X, 0)
    y = np.array(list("abcd"))[class_codes]
    model = SVC().fit(sparse.csr_array(X), y)
    with pytest.raises(ValueError, match="Pass labels"):
        predict_with_libsvm(model, X)
    predictions = predict_with_libsvm(model, X, labels=[ord(letter) for letter in "abcd"])
    assert [chr(int(code)) for code in predictions] == model.predict(X).tolist()


def test_failed_export_raises_and_writes_no_file(binary, tmp_path):
    pipeline = make_pipeline(preprocessing.StandardScaler(), SVC()).fit(*binary)
    with pytest.raises(ValueError, match="needs a range_path"):
        export_libsvm(pipeline, tmp_path / "model")
    with pytest.raises(FileNotFoundError):
        export_libsvm(pipeline, tmp_path / "model", tmp_path / "missing" / "range")
    with pytest.raises(ValueError, match=r"PCA\(\) cannot be expressed"):
        export_libsvm(make_pipeline(PCA(), SVC()).fit(*binary), tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("scaler", ["passthrough", preprocessing.MaxAbsScaler()], ids=str)
def test_large_feature_offset_is_removed_only_with_range_path(
    scaler, predict_with_libsvm, tmp_path
):
    seconds = np.random.default_rng(1).uniform(0, 6000, 300)
    X, y = (1.7e9 + seconds)[:, None], (seconds // 700 % 2).astype(int)
    feature_scale = 1.0 if scaler == "passthrough" else 1.7e9
    model = make_pipeline(scaler, SVC(C=10, gamma=1e-5 * feature_scale**2)).fit(X, y)
    assert model.score(X, y) > 0.9
    assert predict_with_libsvm(model, X).tolist() == model.predict(X).tolist()
    export_libsvm(model[-1], tmp_path / "unscaled_model")
    vector_lines = (tmp_path / "unscaled_model").read_text().split("\nSV\n")[1].splitlines()
    assert [float(line.split(":")[1]) for line in vector_lines] == list(
        model[-1].support_vectors_[:, 0]
    )


@pytest.mark.parametrize("svm_class", [NuSVC, NuSVR, OneClassSVM])
def test_libsvm_predictions_match_nu_formulations(svm_class, binary, predict_with_libsvm):
    X, y = binary
    model = make_pipeline(preprocessing.StandardScaler(), svm_class()).fit(X, y)
    rows = X + 0.1
    assert predict_with_libsvm(model, rows) == pytest.approx(model.predict(rows), abs=0.01)


@pytest.mark.parametrize("first_index", [0, -1])
def test_centred_feature_with_nonpositive_index_raises(binary, tmp_path, first_index):
    model = make_pipeline(preprocessing.StandardScaler(), SVC()).fit(*binary)
    with pytest.raises(ValueError, match=f"indices starts at {first_index}"):
        export_libsvm(model, tmp_path / "m", tmp_path / "r", indices=first_index + np.arange(6))
