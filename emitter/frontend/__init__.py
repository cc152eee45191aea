"""From the user's files to a program for each signature."""
