"""Commands that submit, inspect and cancel runs, and fetch their results."""
