"""This machine's GPUs. node/gpus/ has all that is particular to their vendor.

driver.py       asks the driver, in a child process, and tells a slow one from a hung one
slots.py        turns its answer into slots
enforcement.py  closes the GPUs to processes outside Rota
"""
