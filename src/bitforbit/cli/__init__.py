"""The command line, and the only package that prints.

Each command is a module that exposes `command`. It imports engines inside that function, so that `--help`
stays quick.
"""
