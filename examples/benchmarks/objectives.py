"""Seven kinds of objective that users write around an SVM. `scripts.py` runs samplers on them.

Each class takes standardised features and a target. An instance is an objective to maximise.
"""

import numpy as np
from sklearn.decomposition import PCA
from sklearn.feature_selection import f_classif
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import minmax_scale, quantile_transform

from optuna_nrga import SVC, SVR

FOLD_COUNT = 3


def suggest_c_and_gamma(trial):
    C = trial.suggest_float("C", 0.01, 1000, log=True)
    return {"C": C, "gamma": trial.suggest_float("gamma", 1e-5, 10, log=True)}


def append_noise_columns(X, column_count):
    return np.column_stack([X, np.random.default_rng(0).normal(size=(len(X), column_count))])


class PlainObjective:
    """The accuracy of an SVM by C and gamma. Subclasses add other parameters."""

    splitter_class = StratifiedKFold

    def __init__(self, X, y):
        self.X, self.y = X, y
        splitter = self.splitter_class(FOLD_COUNT, shuffle=True, random_state=0)
        self.splits = list(splitter.split(X, y))

    def __call__(self, trial):
        return self.cross_validate(SVC(**suggest_c_and_gamma(trial)), self.X)

    def cross_validate(self, model, X):
        return np.mean([self.score_split(model, X, *split) for split in self.splits])

    def score_split(self, model, X, train, test):
        return np.mean(model.fit(X[train], self.y[train]).predict(X[test]) == self.y[test])


class RegressionObjective(PlainObjective):
    """R2 by C, gamma and epsilon. It is clipped at -1, so that no outlier decides a mean."""

    splitter_class = KFold

    def __call__(self, trial):
        epsilon = trial.suggest_float("epsilon", 0.01, 2, log=True)
        return self.cross_validate(SVR(epsilon=epsilon, **suggest_c_and_gamma(trial)), self.X)

    def score_split(self, model, X, train, test):
        residuals = model.fit(X[train], self.y[train]).predict(X[test]) - self.y[test]
        return 1 - min(np.mean(residuals**2) / self.y[test].var(), 2)


class SelectionObjective(PlainObjective):
    """Univariate selection of k features, among the real ones and 100 columns of noise."""

    def __init__(self, X, y):
        super().__init__(append_noise_columns(X, 100), y)
        statistics = [f_classif(self.X[train], y[train])[0] for train, _ in self.splits]
        self.rankings = np.argsort(-np.nan_to_num(statistics), axis=1)

    def __call__(self, trial):
        k = trial.suggest_int("k", 1, 100, log=True)
        model = SVC(**suggest_c_and_gamma(trial))
        pairs = zip(self.rankings[:, :k], self.splits, strict=True)
        return np.mean([self.score_split(model, self.X[:, top], *split) for top, split in pairs])


class ModelChoiceObjective(PlainObjective):
    """A conditional space of three kernels and nearest neighbours."""

    def __call__(self, trial):
        return self.cross_validate(self.suggest_model(trial), self.X)

    def suggest_model(self, trial):
        kind = trial.suggest_categorical("model", ["rbf", "poly", "linear", "knn"])
        if kind == "knn":
            neighbor_count = trial.suggest_int("n_neighbors", 1, 50, log=True)
            return KNeighborsClassifier(neighbor_count, algorithm="kd_tree")
        model = SVC(kernel=kind, C=trial.suggest_float("svc_c", 0.001, 100, log=True))
        if kind == "rbf":
            model.gamma = trial.suggest_float("svc_gamma", 1e-5, 10, log=True)
        elif kind == "poly":
            model.degree = trial.suggest_int("degree", 2, 4)
            model.coef0 = trial.suggest_float("coef0", 0, 2)
        return model


class PipelineObjective(PlainObjective):
    """A choice of scaler, an optional PCA, and class weights."""

    def __init__(self, X, y):
        super().__init__(X, y)
        scaled = {
            "standard": X,
            "minmax": minmax_scale(X),
            "quantile": quantile_transform(X, n_quantiles=50),
        }
        self.components = {name: PCA().fit_transform(table) for name, table in scaled.items()}

    def __call__(self, trial):
        X = self.components[trial.suggest_categorical("scaler", list(self.components))]
        if trial.suggest_categorical("use_pca", [False, True]):
            X = X[:, : trial.suggest_int("n_components", 1, X.shape[1])]
        class_weight = trial.suggest_categorical("class_weight", [None, "balanced"])
        return self.cross_validate(SVC(class_weight=class_weight, **suggest_c_and_gamma(trial)), X)


class MaskObjective(PlainObjective):
    """A switch for each of twelve columns. At most eight are real, and the others are noise."""

    def __init__(self, X, y):
        real = X[:, :8]
        super().__init__(append_noise_columns(real, 12 - real.shape[1]), y)

    def __call__(self, trial):
        switches = [trial.suggest_categorical(f"use_{i}", [False, True]) for i in range(12)]
        return self.cross_validate(SVC(**suggest_c_and_gamma(trial)), self.X * switches)


class WeightObjective(PlainObjective):
    """Six feature weights and an exponent of C. No name tells the sampler that this is an SVM."""

    def __call__(self, trial):
        weights = np.array([trial.suggest_float(f"w{i}", 0.01, 3, log=True) for i in range(6)])
        column_count = self.X.shape[1]
        model = SVC(C=2 ** trial.suggest_float("log2_cost", -5, 9), gamma=1 / column_count)
        return self.cross_validate(model, self.X * weights[np.arange(column_count) % 6])


class SparsityObjective(PlainObjective):
    """Two objectives: the accuracy, and the share of rows that are not support vectors."""

    def __call__(self, trial):
        model = SVC(**suggest_c_and_gamma(trial))
        accuracy = self.cross_validate(model, self.X)
        last_train, _ = self.splits[-1]
        return accuracy, 1 - len(model.support_) / len(last_train)


OBJECTIVES = {
    "C and gamma": PlainObjective,
    "SVR": RegressionObjective,
    "k best features": SelectionObjective,
    "model choice": ModelChoiceObjective,
    "pipeline": PipelineObjective,
    "feature mask": MaskObjective,
    "feature weights": WeightObjective,
}
