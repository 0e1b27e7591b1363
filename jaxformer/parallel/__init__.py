"""Devices: the mesh, where arrays lie on it, and how the process is set up to drive it."""
