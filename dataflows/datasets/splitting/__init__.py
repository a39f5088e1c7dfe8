"""Which split an example is in: by names, by lists and tables, or held out."""
