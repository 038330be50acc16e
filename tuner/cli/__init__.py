"""The `spectune` command."""

from spectune.tuner.cli.entry import main

__all__ = ["main"]
