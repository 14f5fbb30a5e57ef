"""The model's parameters: their rows in a block of particles, and the limits of their prior.

A block holds sixteen particles, one in each lane, and has one row for each parameter.

The tissue's impulse response is sum_i phi_i exp(-theta_i t). Each term is a component, with the
amplitude phi_i and the rate theta_i. In kernels, `order` is the number of components. With
trapping, the last component has a rate of zero.
"""

# The paper compares one to three tissues. Kernels are unrolled up to this order.
MAX_ORDER = 3
ORDER_COUNT = MAX_ORDER + 1  # order 0 has no tissue

# Row indices. LOG_RATE, RATE and PHI each start MAX_ORDER rows, one for each component.
LOG_RATE = 0  # slowest first
RATE = LOG_RATE + MAX_ORDER  # per minute
PHI = RATE + MAX_ORDER  # mL/cm3/min
VB = PHI + MAX_ORDER
LOG_SIGMA = VB + 1  # the noise scale, in the units of CompiledTac.values
INVERSE_NU = LOG_SIGMA + 1  # 1 / the degrees of freedom of t errors, and 0 for normal errors
K1 = INVERSE_NU + 1
OUTCOME = K1 + 1  # the quantity that the kinetic model reports, such as V_D or Ki
PARAMETER_ROWS = OUTCOME + 1

# Represents a rate of zero. Such a component loses 0.002% of its tracer in a day.
LOG_ZERO_RATE = -18.0

# Per minute. A faster component follows the plasma so closely that it looks like blood volume.
MAX_RATE = 3.0
# The prior's lower bound on the rates is a setting, which must lie between these two.
MIN_RATE = 0.0005  # a half-time of a day
MAX_RATE_BOUND = 1.0  # leaves the prior a threefold range
# In mL/cm3/min, from almost no uptake to well above the brain's blood flow, which limits K1.
MIN_K1 = 0.001
MAX_K1 = 5.0
# This keeps nu above 2, so that the noise has a finite variance.
MAX_INVERSE_NU = 0.5
# The minimum noise SD, as a fraction of a TAC's peak. Without it, a noise-free TAC would have an
# improper posterior.
NOISE_FLOOR = 1e-3
# If no frame shows the bolus, blood looks like a fast tissue, and a vessel's vB would explain any
# TAC. So vB is then limited to the range of brain tissue.
MAX_VB_WITHOUT_BOLUS = 0.12
