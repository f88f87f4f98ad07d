"""Cfg text as sections, and the keys and shapes that all sections share. Nothing here imports torch."""
