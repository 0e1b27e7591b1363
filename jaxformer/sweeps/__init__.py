"""Sweeps: planning trials, running them, and the statistics that compare their arms."""

BUDGETS = ("parameters", "flops", "tokens")  # Here, so that --help can list them without importing the configs.
