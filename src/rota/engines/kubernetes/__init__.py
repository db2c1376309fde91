"""Pools on Kubernetes. Rota's planner chooses the nodes for a whole gang, and kube-scheduler binds its pods."""
