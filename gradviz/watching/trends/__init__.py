"""The rules for a run that is going wrong without a NaN. They decide, and `watching/alerts.py` words the warnings.

A false alarm is the worse harm, so each rule asks that the run was healthy first and that the fault has lasted.
"""
