"""Monitoring: metrics for Prometheus, and the health check. service.py computes the metrics."""
