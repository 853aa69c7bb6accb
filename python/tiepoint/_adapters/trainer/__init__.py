"""The transformers Trainer, and the numbered runs that it and accelerate keep."""
