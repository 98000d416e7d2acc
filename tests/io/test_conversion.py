"""`as_sklearn`."""

import pickle

import numpy as np
import pandas as pd
import pytest
import skops.io
from scipy import sparse
from skl2onnx import to_onnx
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from optuna_nrga import SVC, SVR, AutoScaler, GridSearchCV, NRGASearchCV, as_sklearn, load_model


@pytest.fixture
def dataset(binary):
    """X and y, with one binary feature and unscaled continuous features."""
    X, y = binary
    return np.column_stack([X[:, 0] > 0, 50 * X + 7]), y


@pytest.mark.parametrize(
    "convert_input", [np.array, sparse.csr_array, lambda X: pd.DataFrame(X).add_prefix("x")]
)
@pytest.mark.parametrize("scaling", ["standard", "minmax", "quantile"])
@pytest.mark.filterwarnings("error")
def test_converted_scaler_transforms_identically(dataset, scaling, convert_input):
    X, y = dataset
    X = convert_input(X)
    scaler = AutoScaler(scaling, relevance=1.0).fit(X, y)
    actual = sparse.csr_array(as_sklearn(scaler).transform(X))
    expected = sparse.csr_array(scaler.transform(X))
    np.testing.assert_allclose(actual.toarray(), expected.toarray(), atol=1e-9)


@pytest.mark.parametrize(
    "wrap_model",
    [
        lambda model, data: model,
        lambda model, data: NRGASearchCV(model, n_trials=2),
        lambda model, data: GridSearchCV(model, {"svc": [SVC(C=1), SVC(C=5)]}),
        lambda model, data: CalibratedClassifierCV(NRGASearchCV(model, n_trials=1), cv=2),
        lambda model, data: CalibratedClassifierCV(FrozenEstimator(model.fit(*data))),
    ],
)
def test_converted_model_has_no_package_class_and_the_original_is_unchanged(dataset, wrap_model):
    X, y = dataset
    original = wrap_model(make_pipeline(AutoScaler(), SVC()), dataset).fit(X, y)
    converted = as_sklearn(original)
    assert b"optuna" in pickle.dumps(original)
    assert b"optuna" not in pickle.dumps(converted)
    np.testing.assert_array_equal(converted.predict(X), original.predict(X))


@pytest.mark.parametrize("scaling", ["standard", "minmax", "quantile"])
def test_converted_model_works_with_skops_and_onnx(dataset, scaling):
    onnxruntime = pytest.importorskip("onnxruntime")
    X, y = dataset
    model = make_pipeline(AutoScaler(scaling, 0.5), SVR()).fit(X, y)
    converted = skops.io.loads(skops.io.dumps(as_sklearn(model)))
    X = X.astype(np.float32)
    session = onnxruntime.InferenceSession(to_onnx(converted, X[:1]).SerializeToString())
    np.testing.assert_allclose(session.run(None, {"X": X})[0][:, 0], model.predict(X), atol=1e-3)


@pytest.mark.parametrize("scaling", ["standard", "quantile"])
@pytest.mark.filterwarnings("error")
def test_converted_scaler_keeps_pandas_output(dataset, scaling):
    X, _ = dataset
    X = pd.DataFrame(X).add_prefix("x")
    scaler = AutoScaler(scaling).set_output(transform="pandas").fit(X)
    pd.testing.assert_frame_equal(as_sklearn(scaler).transform(X), scaler.transform(X))


def test_local_function_is_preserved(dataset):
    model = make_pipeline(FunctionTransformer(lambda X: X / 50), SVC()).fit(*dataset)
    assert as_sklearn(model).score(*dataset) == model.score(*dataset)


def test_saved_model_is_converted_to_its_pipeline(run, table):
    table.to_csv("t.csv", index=False)
    run("tune", "t.csv", "--drop", "colour", "--trials", 2, "--model", "m")
    model = load_model("m")
    codes = as_sklearn(model).predict(table[["Size cm", "weight"]].to_numpy())
    np.testing.assert_array_equal(model.classes_[codes], model.predict(table))


def test_unfitted_model_and_search_without_refit_are_rejected(dataset):
    with pytest.raises(NotFittedError):
        as_sklearn(SVC())
    with pytest.raises(ValueError, match="refit=False"):
        as_sklearn(NRGASearchCV(SVC(), n_trials=1, refit=False).fit(*dataset))
