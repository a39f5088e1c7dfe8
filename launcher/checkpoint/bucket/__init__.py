"""Runs in object storage. docs/reference/run-folder.md describes the layout and the protocol."""
