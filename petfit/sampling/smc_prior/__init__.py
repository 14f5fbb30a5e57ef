"""Sequential Monte Carlo with likelihood tempering, from the prior to the posterior."""
