"""Exporting a trained model for other programs."""
