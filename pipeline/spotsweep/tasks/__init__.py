"""What a model predicts: a class, tags or a number. Each task has its targets, loss, scores and report sections."""
