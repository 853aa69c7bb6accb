"""What saves and loads share: tensors, models and values, whatever their framework."""
