"""Secrets: encrypted values of users and teams, which runs get as variables. service.py stores them."""
