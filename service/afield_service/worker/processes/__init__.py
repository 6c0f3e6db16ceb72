"""The worker's helper processes, which can be killed without losing a tensor."""
