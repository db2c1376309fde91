"""Task files, in the shape that Transformer Lab gave them."""
