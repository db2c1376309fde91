"""The server's database: SQLite, or PostgreSQL.

store.py           reads records; history.py has the queries behind the console's pages
journal.py         writes records, in batches and off the event loop
collection.py      a small set of records that is kept whole in memory
records.py         how each kind of record becomes a row; tables.py is the schema, and migrations/ its history
attempt_pages.py   a run's earlier attempts, stored apart from its record
checkpoints.py     the ledger's running totals
environments.py    the table of submit environments; vault.py encrypts them, and secrets
damage.py          reads records that may be damaged
snapshots.py       copies all records for a backup
database.py        the interface that sqlite.py and postgres.py implement; opening.py picks one
"""
