"""Inference: applies a set of models to audio or stored features, and returns one row per window."""
