"""How values, batches and a user's code are written as bytes."""
