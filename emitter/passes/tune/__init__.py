"""Passes that suit the work to the way that the runtime does it."""
