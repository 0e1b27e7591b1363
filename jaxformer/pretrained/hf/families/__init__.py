"""The Hugging Face model types that jaxformer ships."""
