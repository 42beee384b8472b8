"""Turning the finals' saved logits into test scores, the report and the published model."""
