"""Submitting, operating and inspecting, from any process."""
