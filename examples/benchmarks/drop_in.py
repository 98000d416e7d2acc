"""The accelerated SVC against scikit-learn's: in an Optuna study, and in single calls."""

import itertools
import warnings

import numpy as np
import optuna
import pandas as pd
from common import load_scaled_dataset, make_parser, measure_seconds, time_call
from scipy import sparse
from scipy.stats import gmean
from sklearn import svm
from sklearn.model_selection import ShuffleSplit, cross_val_score

from optuna_nrga import SVC, NRGASampler

STUDY_SETS = ["segment", "spambase", "phoneme", "dna", "madelon", "usps"]
SINGLE_CALL_SETS = ["magic", "letter", "usps", "dna", "words"]
ROW_COUNTS = [100, 500, 2000, 6000, 20_000]


def measure_study(X, y, cv):
    """Run 24 trials with the accelerated SVC, and then the same trials with scikit-learn's."""

    def objective(trial):
        C = trial.suggest_float("C", 1e-2, 1e3, log=True)
        gamma = trial.suggest_float("gamma", 1e-4, 1, log=True)
        return cross_val_score(SVC(C=C, gamma=gamma), X, y, cv=cv).mean()

    study = optuna.create_study(direction="maximize", sampler=NRGASampler(seed=0))
    accelerated_seconds = measure_seconds(study.optimize, objective, 24)
    models = [svm.SVC(**trial.params) for trial in study.trials]
    sklearn_seconds, sklearn_scores = time_call(
        lambda: [cross_val_score(model, X, y, cv=cv).mean() for model in models]
    )
    differences = np.subtract(sklearn_scores, [trial.value for trial in study.trials])
    return {
        "sklearn": sklearn_seconds,
        "accelerated": accelerated_seconds,
        "speedup": sklearn_seconds / accelerated_seconds,
        "largest difference": np.abs(differences).max(),
    }


def report_studies(args):
    splitters = {"One split": ShuffleSplit(1, test_size=0.25, random_state=0), "Five folds": 5}
    for title, cv in splitters.items():
        rows = {}
        for name in args.sets:
            X, y = load_scaled_dataset(args.data, name, 3000)
            rows[name] = measure_study(X, y, cv)
        table = pd.DataFrame(rows).T
        print(f"{title}: geometric mean {gmean(table['speedup']):.1f}")
        print(table.round(4).to_string())


def make_bag_of_words(row_count):
    """Return sparse rows like those of short texts, in which three words depend on the class."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=row_count)
    columns = rng.zipf(1.3, (row_count, 30)) % 20_000
    columns[:, :3] = rng.integers(40, size=(row_count, 3)) + 20 * y[:, None] + 100
    row_offsets = 30 * np.arange(row_count + 1)
    X = sparse.csr_matrix((np.full(columns.size, 0.2), columns.ravel(), row_offsets))
    X.sum_duplicates()
    return X, y


def measure_min_seconds(function, *args):
    """Repeat the call for at least 0.3 s, and return its shortest duration."""
    durations = []
    while sum(durations) < 0.3:
        durations.append(measure_seconds(function, *args))
    return min(durations)


def report_single_calls(args):
    rows = {}
    for name, row_count in itertools.product(SINGLE_CALL_SETS, ROW_COUNTS):
        if name == "words":
            X, y = make_bag_of_words(row_count)
        else:
            X, y = load_scaled_dataset(args.data, name, row_count)
        if (name, len(y)) in rows:  # The whole set was measured already.
            continue
        row = {}
        for label, model in {"sklearn": svm.SVC(), "accelerated": SVC()}.items():
            row[f"fit, {label}"] = 1000 * measure_min_seconds(model.fit, X, y)
            row[f"predict, {label}"] = 1000 * measure_min_seconds(model.predict, X[:5000])
        rows[name, len(y)] = row
    table = pd.DataFrame(rows).T
    for method in ("fit", "predict"):
        table[f"{method}, speedup"] = table[f"{method}, sklearn"] / table[f"{method}, accelerated"]
    print(f"Milliseconds\n{table.sort_index(axis=1).round(1).to_string()}")


def main():
    parts = {"scripts": report_studies, "single": report_single_calls}
    parser = make_parser(__doc__, STUDY_SETS)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    warnings.simplefilter("ignore")
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
