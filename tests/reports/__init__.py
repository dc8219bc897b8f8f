"""This file makes the directory a package, whose tests share one browser."""
