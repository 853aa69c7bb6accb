"""transformers and PEFT models."""
