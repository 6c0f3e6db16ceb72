"""Work that spans several devices."""
