"""Run time of each feature, in Python and on the command line, on a small and a large file."""

import os
import subprocess
import sys
import tempfile
import warnings

import pandas as pd
from common import load_dataset, make_parser, measure_seconds
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import optuna_nrga as nrga

COMMAND_TEMPLATES = [
    "tune {} --model model",
    "predict model {}",
    "assess {}",
    "compare {} --samplers NRGA TPE --seeds 1 --evaluations 5",
]


def measure_command(arguments, **environment):
    command = [sys.executable, "-m", "optuna_nrga", *arguments.split()]
    return measure_seconds(
        subprocess.run, command, check=True, capture_output=True, env=os.environ | environment
    )


def measure_features(data_directory, name):
    """Return the seconds of each feature on the data set `name`."""
    X, y = load_dataset(data_directory, name)
    path = data_directory / f"{name}.csv.gz"
    search = nrga.NRGASearchCV(make_pipeline(StandardScaler(), nrga.SVC()), random_state=0)
    baselines = search.estimator, HistGradientBoostingClassifier()
    labels = range(len(set(y)))
    calls = {
        "NRGASearchCV.fit": lambda: search.fit(X, y),
        "NRGASearchCV.predict": lambda: search.predict(X),
        "NRGASearchCV.summary": search.summary,
        "as_sklearn": lambda: nrga.as_sklearn(search),
        "export_libsvm": lambda: nrga.export_libsvm(
            search, "svm.model", "svm.range", labels=labels
        ),
        "assess": lambda: nrga.assess(clone(search), X, y),
        "baselines of assess": lambda: [cross_val_score(model, X, y) for model in baselines],
    }
    seconds = {title: measure_seconds(call) for title, call in calls.items()}
    for template in COMMAND_TEMPLATES:
        seconds[f"optuna-nrga {template.split()[0]}"] = measure_command(template.format(path))
    seconds["load_model, predict"] = measure_seconds(lambda: nrga.load_model("model").predict(path))
    return seconds


def main():
    args = make_parser(__doc__, ["pima", "magic"]).parse_args()
    warnings.simplefilter("ignore")
    data_directory = args.data.resolve()
    # A warm-up, so that imports are not timed.
    nrga.NRGASearchCV(nrga.SVC(), n_trials=1).fit(*load_dataset(data_directory, args.sets[0]))
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        columns = {name: measure_features(data_directory, name) for name in args.sets}
        print(pd.DataFrame(columns).round(3))
        cold_seconds = measure_command(
            f"tune {data_directory / args.sets[0]}.csv.gz --seed 1",
            NUMBA_CACHE_DIR="empty",
            XDG_CACHE_HOME="empty",
        )
        print(f"tune, including compilation: {cold_seconds:.1f}")


if __name__ == "__main__":
    main()
