"""Container images that users build on the server, and the containers that runs make of images.

service.py      finds, deletes and prunes images
builds.py       submits the runs that build them
containers.py   removes the containers of ended runs
"""
