"""The run folder: its files, its transactions and its links to other runs."""
