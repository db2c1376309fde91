"""Volumes: named disks of a fixed size, which live in one pool and outlast runs.

attachments.py  the volumes' records, and which runs may mount them
service.py      creates, resizes, removes and charges for volumes
"""
