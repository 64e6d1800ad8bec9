"""All that is particular to run folders of format 1, with a module for each topic.

Each function turns what such a file holds into what format 2 holds, as the file is read. The
folder itself changes only when a command writes to it.
"""
