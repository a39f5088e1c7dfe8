"""From what the user asked for to a model with its config, weights and data."""
