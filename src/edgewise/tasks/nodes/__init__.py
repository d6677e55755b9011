"""One prediction for each node of one graph, whole or sampled."""
