"""Replicas of the server, on Ray Serve. Nothing else imports Ray."""
