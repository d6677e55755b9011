"""Drawing some of a large graph's edges for each batch."""
