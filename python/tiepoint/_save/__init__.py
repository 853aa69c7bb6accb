"""A save, from the caller's objects to the native State."""
