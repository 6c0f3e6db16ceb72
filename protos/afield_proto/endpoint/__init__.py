"""What it takes to reach a daemon and be trusted by it: addresses, tokens and certificates."""
