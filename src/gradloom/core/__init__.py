"""Configs, the rank mesh, parameter geometry and collectives."""
