"""Scoring a model against labels, and plots of the result."""
