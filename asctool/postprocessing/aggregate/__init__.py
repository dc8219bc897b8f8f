"""Aggregation of window rows into clips, timelines and surveys."""
