"""One save, from the request to the upkeep that follows it."""
