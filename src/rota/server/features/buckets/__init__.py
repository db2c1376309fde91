"""Buckets: named object stores (S3, GCS, Azure) that runs can mount.

service.py  the buckets, their credentials, and who may use them
objects.py  lists, reads and writes a bucket from the server, through rclone
"""
