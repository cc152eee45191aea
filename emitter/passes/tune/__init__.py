"""Performance tuning: passes that pick the form that the runtime executes fastest."""
