"""The worker tasks and the store writer of `extract` and `augment`."""
