"""Replays a trace through the planner that runs the live queue."""
