"""What `af.write` is writing, which no reader sees until it is committed."""
