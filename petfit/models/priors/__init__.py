"""The standard, custom, learned and local priors, as densities for kernels and as random draws."""
