"""The importance sampler's proposal for one order's posterior, which can be sampled and evaluated.

The log rates come from an adaptive mixture (`rate_mixture`). Given those, the model is linear, so
the amplitudes and the noise parameters come from a conditional around the least-squares solution
(`conditional`). `joint` combines the two. Here `order` counts exponential components, and `rss` is
a weighted residual sum of squares.
"""
