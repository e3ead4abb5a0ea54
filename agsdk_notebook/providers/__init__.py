"""Model access: the client, wire protocols, rate limiting, prices, replay and the local model."""
