"""What every model shares: the pipeline, the job, the losses, the predictor and the base class."""
