"""Taggers, which score the presence of sound sources independently of each other and of the scene."""
