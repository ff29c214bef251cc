"""The H100 backend. docs/hopper.md explains how it works."""
