"""The readers of release 0.1.0 that have since been corrected.

Runs that it began depend on the examples, classes and splits that these give. Do not fix them.
"""
