"""Passes that leave less work to do, on any target."""
