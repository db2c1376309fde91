"""Installs, upgrades and uninstalls a shared server on this machine.

It acts as a client of the server: the old release carries out an upgrade, so it must not rely on the new one's
internals.
"""
