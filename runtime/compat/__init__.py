"""The interfaces of SHARK-Studio and EAGLE, on an engine."""
