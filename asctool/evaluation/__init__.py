"""Alignment of predictions with labels, metrics and confidence intervals."""
