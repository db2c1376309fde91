"""The use cases, and the loop that applies policy. The only writer of state."""
