"""Evaluation turns the logits that the finals saved into test scores, the report and the published model."""
