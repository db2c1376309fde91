"""The door to services: HTTP and WebSockets, on a port and under host names that are not the console's."""
