"""A cluster's status, as plain data and as text."""
