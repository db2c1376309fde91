"""Packs and unpacks a folder as a tar.gz, on its way to a job or back.

The client, the server and the supervisor all use it. It runs on Python 3.8 and on Windows, and never with more
privilege than the files' owner has.
"""
