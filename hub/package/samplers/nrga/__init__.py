from optuna_nrga import nested
from optuna_nrga import NRGASampler
from optuna_nrga import SVMObjective


__all__ = ["NRGASampler", "SVMObjective", "nested"]
