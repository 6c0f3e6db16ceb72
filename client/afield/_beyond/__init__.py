"""What NumPy users reach for beyond the standard."""

__all__: list[str] = []
