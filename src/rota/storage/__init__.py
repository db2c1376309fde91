"""The server's own disk, as both engines and features use it.

artifacts.py       runs' outputs
volume_images.py   volumes, as ext4 images that loop_devices.py allocates and mounts
shared_folders.py  sharing between Unix accounts, by ACLs
space.py           free space, and the margin that is kept from runs
guard/             the process that stops runs from filling the disk
removals.py        removing users' folders, or setting them aside
quarantine.py      where damaged records are kept
walking.py         walking users' folders safely as root
"""
