"""Turns an export request into a build."""
