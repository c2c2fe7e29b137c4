"""Exact nearest neighbours, without holding all the scores."""
