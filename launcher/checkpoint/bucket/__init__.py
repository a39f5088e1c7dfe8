"""Runs in object storage. docs/object-storage.md describes the layout and the protocol."""
