"""Hands this machine's GPUs from its personal servers to a shared server that has been installed beside them.

No run is moved. A personal server keeps its runs and its history, and no GPU has two owners at any moment:

1. Each personal server lists the GPUs that it may give out, in a file in its folder.
2. The install lists the personal servers that it finds. The shared server skips the GPUs that they list or hold.
3. A personal server that sees a shared one refuses new GPU runs. Once its waiting ones have started, it empties its
   list. One that starts beside a shared server lists nothing.
4. The shared server forgets a personal server that lists and holds nothing.
"""
