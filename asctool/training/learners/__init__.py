"""The fitting procedures for a recipe's members: one module per algorithm."""
