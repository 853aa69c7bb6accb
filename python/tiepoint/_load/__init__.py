"""A load, from the open checkpoint to the restored objects."""
