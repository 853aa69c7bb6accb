"""The names, shapes and dtypes that a model gets in its files, where those are not its own."""
