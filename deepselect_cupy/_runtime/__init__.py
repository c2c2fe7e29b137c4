"""The way from a call's arrays to its launches."""
