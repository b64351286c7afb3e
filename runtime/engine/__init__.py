"""The Python API: an engine, its replies, conversations and tenants."""
