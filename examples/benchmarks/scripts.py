"""`NRGASampler` beside Optuna's samplers, in flat studies of the objectives in `objectives.py`.

Regret is the best score of any run on a problem minus that of one run, in percentage points.
`GPSampler` needs PyTorch, and runs half as many trials, since its suggestions are slow.
"""

import itertools
import time
import warnings

import numpy as np
import optuna
import pandas as pd
import sklearn
from common import REGRESSION_SETS, load_scaled_dataset, make_parser, reference_cache
from joblib import Parallel, delayed
from objectives import OBJECTIVES, SparsityObjective
from optuna.samplers import GPSampler, NSGAIISampler, TPESampler

from optuna_nrga import NRGASampler

# The sampler's constants were chosen on other data sets.
DEFAULT_SETS = ["ionosphere", "german", "segment", "airfoil", "wine_quality_white"]
ROW_COUNT = 200
SAMPLERS = {"NRGA": NRGASampler, "TPE": TPESampler, "GP": GPSampler, "NSGA-II": NSGAIISampler}
TRIAL_COUNTS = {"NRGA": 100, "TPE": 100, "GP": 50}
CHECKPOINTS = [20, 50, 100]


def run_study(objective_class, X, y, sampler_name, seed, trial_count):
    """Return the values of the trials, shape (trial_count, n_objectives)."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    directions = ["maximize"] * (2 if objective_class is SparsityObjective else 1)
    with (
        warnings.catch_warnings(action="ignore"),
        sklearn.config_context(assume_finite=True, skip_parameter_validation=True),
    ):
        sampler = SAMPLERS[sampler_name](seed=seed)
        study = optuna.create_study(directions=directions, sampler=sampler)
        study.optimize(objective_class(X, y), trial_count)
    return np.array([trial.values for trial in study.trials])


def run_studies(args, objectives, trial_counts):
    """Return a table with one row for each study. Only the other samplers' studies are cached."""
    data = {name: load_scaled_dataset(args.data, name, ROW_COUNT) for name in args.sets}
    rows = [
        (seed, kind, name, sampler)
        for seed, kind, name, sampler in itertools.product(
            range(args.seeds), objectives, args.sets, trial_counts
        )
        if (kind == "SVR") == (name in REGRESSION_SETS)
    ]
    run_cached_study = reference_cache.cache(run_study)
    values = Parallel(n_jobs=args.jobs)(
        delayed(run_study if sampler == "NRGA" else run_cached_study)(
            objectives[kind], *data[name], sampler, seed, trial_counts[sampler]
        )
        for seed, kind, name, sampler in rows
    )
    return pd.DataFrame(rows, columns=["seed", "kind", "set", "sampler"]).assign(values=values)


def report_regret(args):
    table = run_studies(args, OBJECTIVES, {name: TRIAL_COUNTS[name] for name in args.samplers})
    best_scores = (
        table["values"].map(np.max).groupby([table["kind"], table["set"]]).transform("max")
    )
    for count in CHECKPOINTS:
        scores = [v[:count].max() if len(v) >= count else np.nan for v in table["values"]]
        regrets = table.assign(regret=100 * (best_scores - scores))
        means = regrets.pivot_table("regret", "kind", "sampler", sort=False)
        means.loc["mean"] = means.mean()
        worst_seeds = regrets.groupby(["sampler", "kind", "set"])["regret"].max()
        means.loc["mean of worst seeds"] = (
            worst_seeds.groupby(["sampler", "kind"]).mean().groupby("sampler").mean()
        )
        if "NRGA" in means:
            for peer in means.columns.drop("NRGA"):
                means[f"NRGA / {peer}"] = means["NRGA"] / means[peer]
        print(f"Regret after {count} trials\n{means.round(2).to_string()}\n")


def compute_hypervolume(values):
    """Return the area that `values` (n, 2) dominate, above the reference point (0, 0)."""
    first, second = values[np.argsort(-values[:, 0])].T
    return first @ np.diff(np.maximum.accumulate(second), prepend=0)


def report_hypervolume(args):
    trial_counts = dict.fromkeys(["NRGA", "TPE", "NSGA-II"], 50)
    table = run_studies(args, {"sparsity": SparsityObjective}, trial_counts)
    table["hypervolume"] = table["values"].map(compute_hypervolume)
    summary = table.pivot_table("hypervolume", "set", "sampler", aggfunc=["mean", "min"])
    print(f"Hypervolume after 50 trials\n{summary.round(4).to_string()}\n")


def measure_suggestion_milliseconds(sampler, trial_count):
    """Return the mean time to choose C and gamma, over the 20 trials before `trial_count`."""
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    durations = []

    def objective(trial):
        start = time.perf_counter()
        log_c = np.log(trial.suggest_float("C", 0.01, 1000, log=True))
        log_gamma = np.log(trial.suggest_float("gamma", 1e-5, 10, log=True))
        durations.append(time.perf_counter() - start)
        return (log_c + log_gamma + 3) ** 2 + np.sin(log_gamma)

    study.optimize(objective, max(trial_count - 50, 0))
    study.sampler = sampler
    study.optimize(objective, 50)
    return 1000 * np.mean(durations[-20:])


def report_suggestion_time(args):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    milliseconds = {
        name: {n: measure_suggestion_milliseconds(SAMPLERS[name](seed=0), n) for n in (50, 5000)}
        for name in ("NRGA", "TPE")
    }
    print(f"Milliseconds per suggestion\n{pd.DataFrame(milliseconds).round(1).to_string()}")


def main():
    parts = {
        "regret": report_regret,
        "hypervolume": report_hypervolume,
        "time": report_suggestion_time,
    }
    parser = make_parser(__doc__, DEFAULT_SETS)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--samplers", nargs="+", choices=TRIAL_COUNTS, default=["NRGA", "TPE"])
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--jobs", type=int, default=-1)
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
