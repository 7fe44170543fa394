"""Kept for the `relaunch.py` of stored dumps."""
