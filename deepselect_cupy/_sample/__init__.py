"""Drawing a token from each row of logits, filtering the rows, and their log-probabilities."""
