"""Sweeps: planning trials, running them, and the statistics that compare their arms."""
