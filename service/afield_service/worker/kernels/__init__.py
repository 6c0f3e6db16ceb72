"""Ways to run a large kernel so that it can be stopped."""
