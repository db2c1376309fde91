"""`rota cp` and `rota files`: moving files to and from a workspace or a bucket.

service.py      finds the store that a caller names
listings.py     cuts a folder, or a run's outputs, into pages for the console
file_helper.py  the program that opens a folder's files as their user
"""
