"""Puts the package in place of other libraries' own code, through its public API alone."""
