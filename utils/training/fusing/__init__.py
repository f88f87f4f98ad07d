"""Fusing several models into one."""
