"""The client side of the API: a small HTTP transport, the calls that the CLI and SDK share, and the SDK.

It uses only the standard library.
"""
