"""What the project is developed with. None of it is installed."""
