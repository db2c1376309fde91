"""Container images that users build on the server, and the containers that runs make of images.

service.py      builds, finds and deletes images
dockerfiles.py  parses and checks a Dockerfile
containers.py   removes the containers of ended runs
"""
