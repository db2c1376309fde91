"""Programs that the server sends into an instance as source text.

They run on its Python, and import nothing from Rota.
"""
