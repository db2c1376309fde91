"""Who uses the server's disk, and what is done about those who use too much.

usage.py     measures it, for `rota storage` and `rota doctor`
limit.py     enforces the limit `storage`
guarding.py  passes on the disk guard's warnings, and keeps its bans
submits.py   bounds what each person's submits store on a nearly full disk
logs.py      removes logs when their owners ask
"""
