"""The output files of detect.py."""
