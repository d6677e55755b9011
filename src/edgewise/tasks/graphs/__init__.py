"""One prediction for each molecule or other whole graph."""
