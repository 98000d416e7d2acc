"""Plotly figures of stored studies, and their publication to optuna-dashboard."""

from optuna_nrga.visualization import (
    plot_comparison,
    plot_landscape,
    plot_population,
    publish_to_dashboard,
)

__all__ = ["plot_comparison", "plot_landscape", "plot_population", "publish_to_dashboard"]
