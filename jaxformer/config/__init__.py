"""Configs: a ConfigDict at the edge, validated once into the frozen dataclasses that travel inward."""
