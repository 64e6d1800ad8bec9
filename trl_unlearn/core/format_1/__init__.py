"""Migrations for run folders of format 1, with a module for each topic.

Each function converts a file's contents to format 2 as the file is read. The folder itself changes
only when a command writes to it.
"""
