"""One module for each framework. Each is imported only once its framework is in use."""
