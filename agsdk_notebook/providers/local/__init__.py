"""Local models, which llama.cpp serves from a subprocess and which need no API key."""

MODEL_REPOSITORY = "ibm-granite/granite-4.0-350m"
MODEL_REVISION = "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2"
