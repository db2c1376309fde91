"""Commands that make reservations, enter them and forward their ports."""
