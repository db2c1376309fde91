"""The server's features, one in each folder.

Each has an install.py that adds it to a server, and server/main.py lists them. As needed, a folder also has model.py
(values), policy.py (decisions with no I/O), service.py (actions), routes.py (the API), and pages.py and templates/ (the
console).
"""
