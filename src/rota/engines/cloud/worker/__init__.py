"""The SkyPilot worker, which runs in SkyPilot's own Python, carries out one request, and exits.

It calls SkyPilot's catalog, machine templates and provisioners, and not `sky.launch`. That would add an API server here
and Ray on each machine, and its autodown needs the broad cloud role that these machines must not have.
"""
