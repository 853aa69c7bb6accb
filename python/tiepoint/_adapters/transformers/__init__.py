"""transformers and PEFT, and the numbered runs that the Trainer and accelerate keep."""
