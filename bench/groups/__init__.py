"""Each module measures some of the rows."""
