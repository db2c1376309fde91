"""Services: runs that are kept up as replicas, behind a proxy. Query engines are replicas too.

model.py      a service, its replicas' template and its ingress
manifest.py   the format of a service's manifest
service.py    stores services, and scales, restarts and deletes them
policy.py     which replicas to start and retire in a rolling update
replicas.py   keeps a group of replicas running
health.py     one replica's health checks
endpoints.py  balances requests among ready replicas
addresses.py  the proxy's routing table, and signed passes for browsers
proxy/        the reverse proxy
"""
