"""The reverse proxy for services: HTTP and WebSockets, on a port and under host names that are not the console's.

port_holder.py  keeps the port while a shared server is down
serving.py      chooses the port, and accepts connections
requests.py     routes and authenticates a request
exchanges.py    forwards a request and its response
"""
