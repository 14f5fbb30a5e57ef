"""Turn blood recordings into an input function.

`conversion` brings recordings to the tissue's unit and decay reference, and `pool` makes one from a
blood pool in the image. `processing.process_blood` then runs the other modules in turn: cleaning
and outlier removal, merging and cross-calibration, gap interpolation and extrapolation, metabolite
correction, and the estimate of the input function's uncertainty.
"""
