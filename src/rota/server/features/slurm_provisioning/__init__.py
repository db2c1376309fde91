"""Clusters that Rota makes of a lab's own machines, and then keeps in step with itself."""
