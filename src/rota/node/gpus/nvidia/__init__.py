"""NVIDIA's cards.

vendor.py        the `Vendor` interface for them
driver.py        finds and reads cards, through the bindings in nvml.py
devices.py       their device files
installation.py  tells from files alone whether CUDA could start
cuda_test.py     starts CUDA, in the jobs of `rota doctor --test`
"""
