"""Pure decisions. The time is always an argument."""
