"""Arrays and answers on their way between a worker and its client or its peers."""
