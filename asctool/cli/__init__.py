"""The command-line interface: one module per command, which parses the options, calls a stage and prints the result."""
