"""The workers that claim, sample, train and prune trials."""
