"""Errors, the registry, settings and overrides. It knows no config section."""
