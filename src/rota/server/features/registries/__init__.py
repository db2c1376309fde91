"""Image registries: logins of users and teams, and the site's registry.

service.py  stores logins, and gives a launch those that it needs
client.py   asks a registry whether it takes a login
site.py     pushes an image that was built here, when a run on another pool needs it
"""
