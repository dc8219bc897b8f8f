"""Adaptation of a trained model to a few labels (`train --init`). No module here imports torch."""
