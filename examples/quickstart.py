"""Tunes an SVM on scikit-learn's digits, and stores the study in svm.db."""

import optuna
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC

from optuna_nrga import NRGASampler, SVMObjective

X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)

study = optuna.create_study(
    study_name="digits",
    load_if_exists=True,
    direction="maximize",
    sampler=NRGASampler(seed=0),
    storage="sqlite:///svm.db",
)
study.optimize(SVMObjective(X, y), n_trials=12, show_progress_bar=True)

model = SVC(**study.best_params).fit(X, y)
print(f"{study.best_params}: CV {study.best_value:.4f}, test {model.score(X_test, y_test):.4f}")
