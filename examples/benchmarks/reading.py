"""Time to read a CSV file as `optuna-nrga tune` does, compared to `pandas.read_csv`."""

import contextlib
import io
import tempfile

import numpy as np
import pandas as pd
from common import measure_seconds

from optuna_nrga.cli.options import make_parser
from optuna_nrga.cli.training_file import load_training_file


def report_read_times():
    rng = np.random.default_rng(0)
    tables = {
        "100 x 20,000": rng.normal(size=(100, 20_000)).round(3),
        "1,000,000 x 20": rng.normal(size=(10**6, 20)).round(3),
        "1,000,000 x 20, integers": rng.integers(1000, size=(10**6, 20)),
    }
    for title, X in tables.items():
        table = pd.DataFrame(X).add_prefix("x").assign(y=np.arange(len(X)) % 3)
        table.to_csv("rows.csv", index=False)
        args = make_parser().parse_args(["tune", "rows.csv"])
        with contextlib.redirect_stderr(io.StringIO()):
            durations = [
                [
                    measure_seconds(pd.read_csv, "rows.csv"),
                    measure_seconds(load_training_file, args),
                ]
                for _ in range(3)
            ]
        pandas_seconds, nrga_seconds = np.min(durations, axis=0)
        print(
            f"{title}: pandas {pandas_seconds:.2f} s, optuna-nrga {nrga_seconds:.2f} s, "
            f"ratio {nrga_seconds / pandas_seconds:.2f}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        report_read_times()
