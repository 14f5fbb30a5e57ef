"""The default sampler: adaptive importance sampling, with tempered SMC as a fallback.

`sampler` allocates effort among the model orders, and `importance` adapts and samples the proposal
of one order. `tempered_smc` runs if the importance weights remain too uneven, and uses the
Metropolis moves in `moves`.
"""
