"""Alignment and combination of ensemble members, and selection of their weights."""
