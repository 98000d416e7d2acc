"""The progress bar of searches, refits and assessments."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

from optuna_nrga._utils import progress_callback


@contextmanager
def open_progress_bar(is_enabled: bool, **tqdm_options: Any) -> Iterator[Any]:
    """Yield a tqdm bar whose postfix shows the solver's progress during a long fit."""
    if not is_enabled:  # Passing disable=False would override TQDM_DISABLE.
        tqdm_options["disable"] = True
    with tqdm(miniters=0, **tqdm_options) as bar:

        def show_progress(message: str) -> None:
            bar.set_postfix_str(message, refresh=False)
            bar.update(0)  # tqdm redraws at most ten times per second.

        with progress_callback(show_progress):
            yield bar
