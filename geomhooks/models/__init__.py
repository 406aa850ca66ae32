"""All that knows TransformerLens, transformers, tokenizers or checkpoints."""
