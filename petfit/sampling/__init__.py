"""Monte Carlo samplers of the posterior over kinetic parameters and model orders.

`posterior.sample_posterior` is the entry point. It runs one of three samplers on each TAC:
`adaptive_importance` (the default, named "smc"), `mcmc` or `smc_prior`. `shared_proposal` speeds up
the default for images, by reusing one set of particles for a group of similar voxels. The samplers
store particles as `particles` describes, and draw them from the distributions in `proposal`.
"""
