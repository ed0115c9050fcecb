"""What users call. Each estimator checks its arguments, runs the pipeline and keeps the result."""
