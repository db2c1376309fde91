"""Where runs keep what outlives them."""
