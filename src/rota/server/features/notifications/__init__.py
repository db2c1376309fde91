"""Notifications: telling people about their runs and credits, by email or webhook.

policy.py    which changes to a run are reported, and in what words
service.py   people's subscriptions, and who gets each message
outbox.py    stores messages until they are delivered
channels.py  sends one message
"""
