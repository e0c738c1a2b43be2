"""Files that releases wrote, in a folder for each, and the runs that they come from. Never write
them anew with a later version: add a folder for it.
"""
