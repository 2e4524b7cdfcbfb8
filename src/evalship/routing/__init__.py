"""`evalship route`: what each way of choosing a model would score, cost and take."""
