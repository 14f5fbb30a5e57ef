"""The indices of the samplers' rows in a block of particles, which follow the model's parameters.

A particle's state is its log rates and a set of uniform variates. The proposal transforms those
into the other parameters conditionally on the rates, so a move of the rates keeps the amplitudes on
the ridge of the posterior.
"""

from petfit.models.parameters import MAX_ORDER, PARAMETER_ROWS

VB_UNIFORM = PARAMETER_ROWS
NU_UNIFORM = VB_UNIFORM + 1
SIGMA_UNIFORM = NU_UNIFORM + 1
PHI_UNIFORM = SIGMA_UNIFORM + 1  # one row per component
RATE_DENSITY = PHI_UNIFORM + MAX_ORDER  # the proposal density of the rates
LOG_PROPOSAL = RATE_DENSITY + 1  # the log proposal density of the whole state
LOG_WEIGHT = LOG_PROPOSAL + 1  # the log importance weight
WEIGHT = LOG_WEIGHT + 1  # the tempered weight, relative to the largest in the particle set
# Before weighting, 1 where the low-uptake proposal has already drawn the amplitudes. After
# weighting, that proposal's fraction of the particle's density.
LOW_UPTAKE = WEIGHT + 1
PARTICLE_ROWS = LOW_UPTAKE + 1

# The smc-prior sampler has no uniform variates, and reuses their rows for these.
AMPLITUDE_DENSITY = VB_UNIFORM
LOG_RESIDUAL_SD = NU_UNIFORM
