"""`rota query`: SQL over workspaces and buckets, answered by DuckDB engines that run as replicas.

model.py          depots and query clusters
service.py        starts each caller's engines, and relays queries to them
clusters.py       stores depots and query clusters, as types of manifest
manifest.py       the formats of those manifests
query_engine.py   the program that an engine runs
query_readers.py  intercepts DuckDB's file readers
query_files.py    chooses the options with which a file is read
"""
