"""Figures, HTML pages and formatted score tables."""
