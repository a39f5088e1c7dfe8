"""Running many trials of one experiment."""
