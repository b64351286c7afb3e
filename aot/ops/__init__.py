"""The step's operations, as turbine custom ops. Each has a torch reference, and takes the name of a lowering."""
