"""Pooling of window rows, and ensembles of prediction tables."""
