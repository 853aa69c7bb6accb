"""Reads PyTorch's own formats, without running what they hold."""
