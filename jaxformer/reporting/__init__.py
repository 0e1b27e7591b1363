"""Tables, plots and pages. Everything below this layer returns data."""
