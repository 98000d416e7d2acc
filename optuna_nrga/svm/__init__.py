"""Cross-validation of kernel SVMs on a cached kernel. Knows nothing of Optuna."""
