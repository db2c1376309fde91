"""Workspaces: the lasting folder, of a team or a person, that a run has at /workspace and /team.

service.py     which workspace a run gets, and who may open it
folders.py     the default folders, under the server's home
user_files.py  moves a person's files aside when they lose their uid, and back again
"""
