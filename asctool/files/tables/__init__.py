"""Readers for user-supplied tables, and the columns, reader and writers of the prediction table."""
