"""Rate limiting and retries. Every module except `retry` takes the time as `now`, so that tests can simulate it."""
