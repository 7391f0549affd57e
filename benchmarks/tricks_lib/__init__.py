"""The modules of tricks.py."""
