"""Uploads: archives of job folders, for pools that cannot see the submitter's files, and the outputs that come back.

service.py receives them, adds them to launches, and removes them when they are old.
"""
