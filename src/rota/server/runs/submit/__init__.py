"""Submitting a run: parsing what was typed, admission, the choice of sizes and nodes, and queueing."""
