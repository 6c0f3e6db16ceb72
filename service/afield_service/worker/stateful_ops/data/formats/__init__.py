"""Each format that `af.read` takes. Those with a library of their own load at first use."""
