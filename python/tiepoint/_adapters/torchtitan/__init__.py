"""torchtitan, as its checkpoint manager."""
