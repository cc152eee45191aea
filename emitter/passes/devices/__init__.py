"""Passes for a device that lacks some kernels, or gets some wrong. Each target picks those that it needs."""
