"""Trainers, whose loop lies in a library. `table.py` lists them, and each has a small adapter that finds its steps."""
