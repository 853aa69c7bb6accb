"""vLLM, as a loader and as a source of updates."""
