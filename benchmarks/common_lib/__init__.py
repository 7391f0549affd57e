"""Modules that several of the commands use."""
