"""The neutral record of one run: nodes, tensors, passes, statistics and source lines."""
