"""Code that all commands share: the entry point, console output and option definitions."""
