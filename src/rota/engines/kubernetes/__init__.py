"""Pools on Kubernetes. Rota's planner chooses the nodes for a whole gang, and kube-scheduler binds its pods.

engine.py            the engine; settings.py has a pool's settings
cluster.py           the server's copies of nodes and pods; api.py calls the cluster, and objects.py reads its replies
capacity.py          what nodes offer, and what other tenants hold
gangs.py             an attempt's pods; members.py follows one, and symptoms.py interprets its state
manifests.py         a pod's manifest; folders.py has its mounts
agent_connection.py  connects to a pod's agent; spools.py has the files that it is sent
storage.py           volumes and outputs
"""
