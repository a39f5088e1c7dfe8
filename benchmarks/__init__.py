"""Measurements of speed and memory.

Run each as `python -m benchmarks.NAME`; docs/project/benchmarks.md has the results.
"""
