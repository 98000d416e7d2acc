"""Search quality on tabulated score surfaces, where many seeds are cheap.

Regret is the best CV accuracy of a 37 x 41 grid over the paper's ranges minus that of a search, in
percentage points. Each data set gives three subsamples, which are preprocessed differently.
"""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import optuna
import pandas as pd
from common import (
    REGRESSION_SETS,
    TUNING_SETS,
    VALIDATION_SETS,
    load_dataset,
    make_parser,
    reference_cache,
)
from joblib import Parallel, delayed
from optuna.samplers import CmaEsSampler, RandomSampler, TPESampler
from sklearn.preprocessing import minmax_scale, scale

from optuna_nrga import NRGASampler, SVMObjective, nested


class Subsample(NamedTuple):
    row_count: int
    scale_features: Callable
    max_class_count: int


class Search(NamedTuple):
    make_sampler: Callable  # Takes the keyword `seed`.
    n_trials: int
    is_nested: bool = False


DEFAULT_SETS = [
    name for name in TUNING_SETS + VALIDATION_SETS if name not in [*REGRESSION_SETS, "shuttle"]
]
LOG2_GAMMAS = np.linspace(-15, 3, 37)
LOG2_CS = np.linspace(-5, 15, 41)
SUBSAMPLES = [
    Subsample(600, scale, 2),
    Subsample(400, minmax_scale, 5),
    Subsample(250, np.asarray, 3),
]
make_paper_sampler = functools.partial(
    NRGASampler.paper, population_size=5, inner_population_size=5
)
SEARCHES = {
    "NRGA, nested (16 x 10)": Search(NRGASampler, 16, is_nested=True),
    "NRGA, nested (10 x 10)": Search(NRGASampler, 10, is_nested=True),
    "NRGA, flat (100)": Search(NRGASampler, 100),
    "Published, populations of 5 (16 x 25)": Search(make_paper_sampler, 16, is_nested=True),
    "TPE (100)": Search(TPESampler, 100),
    "CMA-ES (100)": Search(CmaEsSampler, 100),
    "Random (100)": Search(RandomSampler, 100),
}


def load_subsample(data_directory, name, subsample_index):
    """Return X and y of one of `SUBSAMPLES`. Classes beyond its maximum are merged."""
    X, y = load_dataset(data_directory, name)
    subsample = SUBSAMPLES[subsample_index]
    rows = np.random.default_rng(subsample_index).permutation(len(y))[: subsample.row_count]
    _, class_indices = np.unique(y, return_inverse=True)
    return subsample.scale_features(X[rows]), class_indices[rows] % subsample.max_class_count


@reference_cache.cache
def compute_score_table(X, y):
    """Return the CV accuracy in percent, with shape (gammas, Cs)."""
    objective = SVMObjective(X, y, space="paper", n_jobs=1)
    points = itertools.product(2**LOG2_GAMMAS, 2**LOG2_CS)
    scores = [objective.fold_scores({"gamma": gamma, "C": C}).mean() for gamma, C in points]
    return 100 * np.reshape(scores, (len(LOG2_GAMMAS), len(LOG2_CS)))


def make_objective(score_table, is_nested):
    """Return an objective that looks up the nearest entry of `score_table`."""

    def prepare(outer_trial):
        gamma = outer_trial.suggest_float("gamma", 2**-15, 2**3, log=True)
        scores_by_c = score_table[round(2 * (np.log2(gamma) + 15))]

        def inner_objective(inner_trial):
            C = inner_trial.suggest_float("C", 2**-5, 2**15, log=True)
            return scores_by_c[round(2 * (np.log2(C) + 5))]

        return inner_objective

    if is_nested:
        return nested(prepare)
    return lambda trial: prepare(trial)(trial)


def compute_regret(score_table, search, seed):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=search.make_sampler(seed=seed))
    study.optimize(make_objective(score_table, search.is_nested), n_trials=search.n_trials)
    return score_table.max() - study.best_value


def compute_mean_regrets(data_directory, name, subsample_index, seed_count):
    with warnings.catch_warnings(action="ignore"):
        score_table = compute_score_table(*load_subsample(data_directory, name, subsample_index))
    row = {"set": name, "Grid (110)": score_table.max() - score_table[::4, ::4].max()}
    seeds = range(subsample_index * seed_count, (subsample_index + 1) * seed_count)
    for label, search in SEARCHES.items():
        row[label] = np.mean([compute_regret(score_table, search, seed) for seed in seeds])
    return row


def main():
    parser = make_parser(__doc__, DEFAULT_SETS)
    parser.add_argument("--seeds", type=int, default=5, help="seeds per subsample")
    args = parser.parse_args()
    rows = Parallel(n_jobs=-1)(
        delayed(compute_mean_regrets)(args.data, name, subsample_index, args.seeds)
        for name in args.sets
        for subsample_index in range(len(SUBSAMPLES))
    )
    table = pd.DataFrame(rows).groupby("set", sort=False).mean()
    groups = {"tuning sets": TUNING_SETS, "validation sets": VALIDATION_SETS, "all": args.sets}
    means = {title: table[table.index.isin(names)].mean() for title, names in groups.items()}
    print(table.round(2).to_string(), pd.DataFrame(means).round(3).to_string(), sep="\n\n")


if __name__ == "__main__":
    main()
