"""Keeping the checked code away from the files that were there, and removing those that it makes.

No existing file is ever moved, opened for writing or deleted, so there is nothing to put back, and nothing to lose if
the process is killed or the disk is full. The code works on a `view` instead, in which stand-ins take the changes.
`diversion` leads the calls of `python_calls` and `native_savers` there, and `hold` ties it all together.
What passes no such call is held back by `open_files`, `memory_maps` and `databases`.
"""
