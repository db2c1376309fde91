"""Quotas: limits on what people may hold, and the prices, credits and ledger of what they spend.

The table of limit keys is in rota/model/limits.py.
"""
