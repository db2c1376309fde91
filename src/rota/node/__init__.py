"""The small program beside each attempt.

It ships as a zipapp to machines that have only Python 3.8 and its standard library.
"""
