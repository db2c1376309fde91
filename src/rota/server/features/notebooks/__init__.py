"""Notebooks: JupyterLab inside a run. service.py starts it, and pages.py sends the browser to it."""
