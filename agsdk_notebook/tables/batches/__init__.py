"""The backend of a table job that sends its requests through the batch API of a provider."""
