"""Sending what a run has committed to MLflow and to Weights & Biases."""
