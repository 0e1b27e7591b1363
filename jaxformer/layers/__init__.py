"""The one block and its parts. Layers are written for one device and name their weights' axes."""
