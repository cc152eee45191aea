"""Development tools. They are not installed."""
