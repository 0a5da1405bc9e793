"""Text and token files: tokenizing, decoding, and finding a trainer its dataset."""
