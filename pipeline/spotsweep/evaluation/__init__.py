"""From saved logits to metrics, a report and a model that serves."""
