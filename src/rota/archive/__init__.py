"""A folder as a tar.gz, on its way to a job or back. The client, the server and the supervisor all use this.

It runs on Python 3.8 and on Windows, and always with no more power than the files' owner has.
"""
