"""The operations that compute their own scores: the indexer and the vector search."""
