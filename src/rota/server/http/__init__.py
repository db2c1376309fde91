"""The HTTP server, authentication, rate limits, what routes are built with, and the shell of the console."""
