"""`python -m tiepoint` is the `tiepoint` command, with the imports that need Python."""

from tiepoint._programs import tiepoint

tiepoint()
