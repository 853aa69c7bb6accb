"""The training loop of Checkpointer.steps."""
