"""The commands for the days after a run, from Python."""
