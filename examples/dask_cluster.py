"""One nested study on a Dask cluster: python dask_cluster.py [SCHEDULER_ADDRESS]

Without an address, it starts two workers on this machine. DaskStorage stores the study on the
scheduler; pass it a database URL if the study must outlive the cluster.
"""

import sys

import optuna
from dask.distributed import Client, LocalCluster
from optuna_integration import DaskStorage
from sklearn.datasets import load_digits

from optuna_nrga import NRGASampler, SVMObjective


def run_trials(study_name, storage, objective, n_trials):
    study = optuna.load_study(study_name=study_name, storage=storage, sampler=NRGASampler(seed=0))
    study.optimize(objective, n_trials=n_trials)


def run_distributed_study(client, X, y, n_trials=16):
    storage = DaskStorage(client=client)
    study = optuna.create_study(direction="maximize", storage=storage)
    objective = SVMObjective(X, y)
    objective.attach(study)  # Stores the default ranges before the workers start.
    remote_objective = client.scatter(objective, broadcast=True)

    # One task per worker, so that each worker computes the distance matrix only once.
    workers = list(client.nthreads())
    futures = []
    for index, worker in enumerate(workers):
        trial_count = len(range(index, n_trials, len(workers)))
        arguments = study.study_name, storage, remote_objective, trial_count
        futures.append(client.submit(run_trials, *arguments, workers=[worker], pure=False))
    client.gather(futures)
    return study


def start_local_cluster():
    return LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


if __name__ == "__main__":
    with Client(sys.argv[1] if len(sys.argv) > 1 else start_local_cluster()) as client:
        study = run_distributed_study(client, *load_digits(return_X_y=True))
        print(f"{len(study.trials)} kernels; accuracy {study.best_value:.4f}, {study.best_params}")
