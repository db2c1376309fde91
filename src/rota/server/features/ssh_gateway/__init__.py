"""An SSH server in front of every run, so that no image needs one. It has no port: the API carries its connections.

model.py        parses SSH public keys
service.py      stores people's keys
connections.py  serves one SSH connection
sessions.py     a connection's channels: shells, commands, sftp and forwards
streams.py      joins two streams
"""
