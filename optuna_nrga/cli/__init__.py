"""The `optuna-nrga` command."""
