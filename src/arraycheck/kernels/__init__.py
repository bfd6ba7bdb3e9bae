"""Which kernel can take a buffer, and its launch."""
