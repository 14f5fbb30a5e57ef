"""The statistical model of a TAC: kinetics, responses to the input, priors, noise and likelihood.

A `KineticModel` is compiled, for one scan's frames and input function, into the `CompiledModel`
that every sampler and point estimator reads. This package knows nothing of files or samplers.
"""
