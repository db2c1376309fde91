"""Quotas: limits on what people may hold, and the prices, credits and ledger of what they spend.

limits.py       stores the limits that admins set; the table of their keys is in rota/model/limits.py
policy.py       which limits apply to whom, and the check at submit
pricing.py      prices a run, and checks that its payers can afford it
credits.py      the arithmetic of rates, holds and balances
ledger.py       grants, holds and charges; checkpoints.py keeps its running totals
metering.py     tops up holds, and stops runs whose credits have run out
budgets.py      an admin's grants and changes to limits, with warnings about who pays
reports.py      reports on limits, credits and usage
routes.py       the API; pages.py and admin_pages.py are the console's pages
"""
