"""Programs that the server sends into an instance as source. They run on its Python, and import nothing of Rota's."""
