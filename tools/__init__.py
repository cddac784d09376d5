"""Dependency installation, scratch servers and the demo, shared by the Makefile's tasks and the tests."""
