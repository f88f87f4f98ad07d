"""Tracking objects through a video, and counting them at lines and in zones."""
