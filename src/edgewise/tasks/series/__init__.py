"""Forecasts of the readings at each node."""
