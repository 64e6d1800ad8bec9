"""The trainer, the online job that it drives, and the run folder that it writes."""
