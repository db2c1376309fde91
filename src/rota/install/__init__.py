"""Puts a shared server on this machine, replaces it with a later release, and takes it away.

It is a client: an upgrade is carried out by the old release, which must not know the new one's insides.
"""
