"""The views: representations of a stretch. `registry.py` looks them up by name."""
