"""Task files, in the shape that Transformer Lab gave them.

files.py       reads one into a script and submit options
parameters.py  its parameters, its sweep, and the placeholders for them
"""
