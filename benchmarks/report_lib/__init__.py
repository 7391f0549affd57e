"""The modules of report.py."""
