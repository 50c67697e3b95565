"""Tests of private modules that need an event loop or a driver."""
