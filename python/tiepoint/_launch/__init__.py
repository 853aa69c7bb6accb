"""Who this process is in its job, and how it finds the others."""
