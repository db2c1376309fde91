"""Authentication.

callers.py      finds the user behind a uid or a token, and checks that they still have access
tokens.py       API tokens, and the closing of connections whose access has ended
sessions.py     the console's sign-in links and sessions
openid.py       the OpenID Connect client for single sign-on
identities.py   maps a provider's identity to a user
model.py        the records and values of those
routes.py       the API; pages.py has the console's sign-in pages
"""
