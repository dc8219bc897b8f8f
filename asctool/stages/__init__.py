"""The Python API, with one module per command."""
