"""Production monitoring: the abstention rate and the rate of agreement with doctors."""
