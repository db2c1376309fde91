"""The simulator: replays a trace of past jobs through the planner that runs the live queue."""
