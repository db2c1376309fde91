"""A node's GPUs: finding them, their device files, the variables that name them, and their readings.

vendor.py  the interface, and `VENDOR`, through which the rest of Rota reaches it
model.py   the values that it answers with
probe.py   a child process that asks the driver, so that a driver that hangs can be killed
nvidia/    NVIDIA's libraries, device files and variables
"""
