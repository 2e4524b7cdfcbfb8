"""`evalship audit`: people label outputs, to learn how far a judge can be believed."""
