"""The names of graph collections, through which a layer offers something to a single feature."""

BATCH_NORMS = "launcher_batch_norms"  # the names of the layers that can give their moments
BATCH_MOMENTS = "launcher_batch_moments"  # (name, [mean, variance]), outside the training step
MIXED_INPUTS = "launcher_mixed_inputs"  # a tower's inputs as the model altered them, for a teacher
OPTIMIZER_STATE = "launcher_optimizer_state"  # names of an own optimiser's, outside optimizer/
FIRST_VALUES = "launcher_first_values"  # (variable, function that gives its initial array)
BATCH_NOISE = "launcher_batch_noise"  # ops by which a Keras layer draws outside training
