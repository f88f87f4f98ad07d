"""Balancers: how a step combines its tasks. Importing this package registers the built-in ones."""

from utils.training.balancers import fixed, pcgrad, uncertainty  # noqa: F401
