"""One module for each part of the console. `routes` in each is what app.py serves."""
